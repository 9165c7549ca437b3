from pcawhite.cli.process import main

main()
