kmq compress sample_images/cat.png -o cat.kmq
kmq inspect cat.kmq --against sample_images/cat.png --plot inspect.png
