"""`python -m launcher.train RUN`: one rank of the run that is planned in that folder."""

import sys

from launcher.run.lifetime import die_with_parent

if __name__ == "__main__":
    die_with_parent()  # before the imports, which take seconds
    from launcher.train.process import main

    main(sys.argv[1:])
