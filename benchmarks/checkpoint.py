"""Write a published architecture with random weights as a folder that mlx-lm's commands can load."""

import argparse
import json
from pathlib import Path

import sides
from mlx_lm.utils import save_model

from backend_cuda.synthetic import models, tokenizer
from backend_cuda.synthetic.configs import CONFIGS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=list(CONFIGS))
    parser.add_argument("folder", type=Path, help="a new folder")
    parser.add_argument("--bits", type=int, default=4, help="16 for unquantized")
    parser.add_argument("--layers", type=int, help="fewer than the model has")
    args = parser.parse_args()
    args.folder.mkdir(parents=True)
    sides.activate()
    overrides = {"num_hidden_layers": args.layers} if args.layers else {}
    config, model = CONFIGS[args.model] | overrides, models.build(args.model, args.bits, **overrides)
    if args.bits < 16:
        config["quantization"] = {"group_size": 64, "bits": args.bits} | {
            path: {name: getattr(module, name) for name in ("group_size", "bits", "mode")}
            for path, module in model.named_modules()
            if "scales" in module
        }
    save_model(args.folder, model, donate_model=True)
    documents = {"config.json": config | {"transformers_version": "5.8.1"}}
    for name, document in (documents | tokenizer.documents(config["vocab_size"], 256)).items():
        (args.folder / name).write_text(json.dumps(document))
    (args.folder / "chat_template.jinja").write_text(tokenizer.CHAT_TEMPLATE)


if __name__ == "__main__":
    main()
