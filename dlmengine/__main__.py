from dlmengine.cli import main

main()
