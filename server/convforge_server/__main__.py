from convforge_server.cli import main

main()
