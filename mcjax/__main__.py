import sys

from mcjax.cli import main

sys.exit(main())
