"""Write a published architecture with random weights as a folder that mlx-lm or mlx-vlm can load."""

import argparse
from pathlib import Path

import sides

from backend_cuda.synthetic import checkpoints, models, vlms
from backend_cuda.synthetic.configs import CONFIGS
from backend_cuda.synthetic.vlm_configs import PUBLISHED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(CONFIGS | PUBLISHED))
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--bits", type=int, default=4, help="16 for unquantized")
    parser.add_argument("--layers", type=int, help="fewer than a text model has")
    args = parser.parse_args()
    sides.activate()
    if args.model in CONFIGS:
        overrides = {"num_hidden_layers": args.layers} if args.layers else {}
        documents = checkpoints.text_documents(CONFIGS[args.model] | overrides)
        checkpoints.write(args.folder, models.build(args.model, args.bits, **overrides), documents)
    else:
        vlms.write_checkpoint(args.folder, PUBLISHED[args.model], args.bits)


if __name__ == "__main__":
    main()
