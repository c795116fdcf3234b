printf '%s\n' 191e21 e8e8e8 125f20 2157ba b21318 efde44 d06a28 > panel.hex
kmq compress sample_images/cat.png --palette panel.hex -o cat.bin
kmq compress sample_images/cat.png --palette panel.hex -o preview.png

kmq compress sample_images/screenshot.png --palette '#000,#fff' -o screen.h
kmq compress sample_images/screenshot.png --palette '#000,#fff' --dither ordered -o screen.bin

mkdir sprites && cp sample_images/logo.png sample_images/chart.png sprites
kmq compress sprites --shared --palette '#ff00ff00' --colors 16 --format png -o indexed
kmq inspect indexed/logo.png --save-palette game.gpl
kmq compress sprites --palette game.gpl --dither 0 --format raw -o tiles

kmq compress sample_images/cat.png -o cat.kmq
kmq decompress cat.kmq -o cat.h
