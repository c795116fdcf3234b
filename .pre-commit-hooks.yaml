- id: kmq
  name: shrink PNGs with kmq
  description: Compresses images in place according to kmq.toml, and skips those that cannot shrink.
  entry: kmq compress --in-place
  args: ["--"]
  language: python
  files: (?i)\.(a?png|gif|jpe?g|jpe|jfif|mpo|webp|avif)$
  require_serial: true

- id: kmq-check
  name: check that PNGs are shrunk
  description: Fails if kmq could still shrink a PNG, and changes nothing.
  entry: kmq compress --check --quiet
  args: ["--"]
  language: python
  files: (?i)\.(a?png|gif|jpe?g|jpe|jfif|mpo|webp|avif)$
  require_serial: true

- id: kmq-indexed
  name: shrink PNGs, GIFs and APNGs with kmq
  description: Like the kmq hook, but also rewrites GIFs, APNGs and indexed PNGs, once per file.
  entry: kmq compress --in-place --indexed
  args: ["--"]
  language: python
  files: (?i)\.(a?png|gif|jpe?g|jpe|jfif|mpo|webp|avif)$
  require_serial: true

- id: kmq-check-indexed
  name: check that PNGs, GIFs and APNGs are shrunk
  description: Fails if kmq-indexed would change a file, and changes nothing.
  entry: kmq compress --check --indexed --quiet
  args: ["--"]
  language: python
  files: (?i)\.(a?png|gif|jpe?g|jpe|jfif|mpo|webp|avif)$
  require_serial: true
