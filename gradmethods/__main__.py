import sys

from gradmethods.cli import main

sys.exit(main())
