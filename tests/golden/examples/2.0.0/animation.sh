kmq compress sample_images/typing.gif -o smaller.gif --quality 0-85
kmq compress sample_images/typing.gif -o typing.webp --max-size 5KB
kmq compress sample_images/typing.gif -o typing.kmq --colors 256
kmq decompress typing.kmq -o typing.png
kmq inspect smaller.gif --against sample_images/typing.gif
