"""`python -m keras_dsops`."""

import sys

from keras_dsops.tools.main import main

sys.exit(main())
