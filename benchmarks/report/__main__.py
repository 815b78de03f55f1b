import sys

from benchmarks.report import main

main(sys.argv[1:])
