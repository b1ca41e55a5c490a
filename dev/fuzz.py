"""python dev/fuzz.py [SECONDS] is python test_gemskit.py [SECONDS], and takes its options."""

import subprocess
import sys
from pathlib import Path

tests = Path(__file__).parent.with_name("test_gemskit.py")
sys.exit(subprocess.call([sys.executable, str(tests), *sys.argv[1:]]))
