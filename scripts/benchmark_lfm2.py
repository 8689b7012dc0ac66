"""`benchmark_models.py --models lfm2`, under the name that it was released with."""

from benchmark_models import main

if __name__ == "__main__":
    main(default_models=("lfm2",))
