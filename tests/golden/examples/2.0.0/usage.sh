kmq compress sample_images/cat.png -o cat.kmq
kmq decompress cat.kmq -o restored.png
kmq inspect cat.kmq --against sample_images/cat.png
kmq compress sample_images/chart.png -o chart.png --quality 85
kmq compress - < sample_images/logo.png | kmq decompress - --format webp > logo.webp

kmq compress sample_images/cat.png -o good.png --quality 0-85
kmq compress sample_images/cat.png -o budget.kmq --max-size 30KB --quality 70
kmq compress sample_images/cat.png -o ink.png --palette '#000,#fff'

kmq compress sample_images -o mirror --exclude 'logo*'
kmq decompress mirror -o restored

cp -R sample_images site
kmq compress site --check || echo "some PNGs can shrink"
kmq compress site --in-place
kmq compress site --check

kmq compress site --in-place --indexed
kmq compress site --check --indexed

kmq compress site --in-place --strip
kmq compress site --check --strip
