kmq compress sample_images/chart.png -o chart.png --quality 85
kmq compress sample_images/typing.gif -o typing.webp --quality 0-85    # animations too
kmq compress sample_images -o mirror --format png --max-size 20KB
kmq compress sample_images --check || echo "--in-place could shrink a PNG"
