"""Write the pickle that stands for one release in tests/test_pickles.py.

Run it from this folder with that release's own code on the path:

    mkdir old && git -C ../.. archive COMMIT numpyro_nac | tar -x -C old
    PYTHONPATH=old:.. python write_pickle.py COMMIT.pkl
"""

import pickle
import sys
from pathlib import Path

import numpyro
from public_objects import make_objects, measure

if __name__ == "__main__":
    numpyro.enable_x64()
    objects = make_objects()
    numbers = measure(objects)  # first, so that the pickle also holds whatever use has cached
    Path(sys.argv[1]).write_bytes(pickle.dumps((objects, numbers)))
