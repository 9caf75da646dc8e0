import os
import sys

if __name__ == "__main__":
    # `python -m` makes the user's files importable here, where one could hide a standard module.
    if not sys.flags.safe_path and sys.path[0] == os.getcwd():
        del sys.path[0]

    from aproc.cli.main import main

    main()
