"""`python -m keras_dsops`."""

import sys

from keras_dsops.cli.main import main

sys.exit(main())
