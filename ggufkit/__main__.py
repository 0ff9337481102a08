from ggufkit.cli.main import main

main()
