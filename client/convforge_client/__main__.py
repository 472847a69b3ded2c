from convforge_client.cli.commands import main

main()
