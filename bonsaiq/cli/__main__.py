from bonsaiq.cli.main import main

main()
