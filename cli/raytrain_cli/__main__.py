from raytrain_cli.main import main

main()
