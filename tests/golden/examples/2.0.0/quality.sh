kmq compress sample_images/chart.png -o chart.png --quality 85
kmq inspect chart.png --against sample_images/chart.png
