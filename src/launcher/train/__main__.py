"""`python -m launcher.train RUN`: one rank of the run that is planned in that folder."""

import gc
import sys

from launcher.run.lifetime import die_with_parent

if __name__ == "__main__":
    die_with_parent()  # before the imports, which take seconds
    gc.set_threshold(100_000)  # collections take a fifth of that time
    from launcher.train.process import main

    main(sys.argv[1:])
