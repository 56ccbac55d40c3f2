import sys

from precisionwrap.cli import main

sys.exit(main())
