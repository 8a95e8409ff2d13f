"""LoRA under Flower's FedAvg, as a careful user would write it without fmfl-flower.

Each process loads the model once, the images come preprocessed, and only the adapter travels.
"""

from functools import cache

import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForImageClassification

client_app = ClientApp()
server_app = ServerApp()
load_data = cache(load_file)


@cache
def load_model(name, rank):
    lora = LoraConfig(
        r=rank,
        lora_alpha=rank,
        target_modules=r".*\.(query|value|q_proj|v_proj)",
        modules_to_save=["classifier"],
    )
    torch.manual_seed(0)
    model = AutoModelForImageClassification.from_pretrained(name, num_labels=10)
    torch.nn.init.zeros_(model.classifier.weight)
    return get_peft_model(model, lora).eval()


@client_app.train()
def train(message, context):
    config, silo = context.run_config, context.node_config["partition-id"]
    model, data = load_model(config["model"], config["rank"]), load_data(config["data"])
    pixels, labels = data[f"{silo}.pixels"], data[f"{silo}.labels"]
    set_peft_model_state_dict(model, message.content["arrays"].to_torch_state_dict())
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(trained, lr=config["rate"], weight_decay=0)
    for _ in range(config["steps"]):
        rows = torch.randperm(len(labels))[: config["batch-size"]]
        model(pixel_values=pixels[rows], labels=labels[rows]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    arrays = ArrayRecord(get_peft_model_state_dict(model, save_embedding_layers=False))
    metrics = MetricRecord({"num-examples": len(labels)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)


@server_app.main()
def main(grid, context):
    config = context.run_config
    model, data = load_model(config["model"], config["rank"]), load_data(config["data"])

    @torch.inference_mode()
    def test(number, arrays):
        if not number:
            return
        note = ""
        if number == config["rounds"] or (number - 1) % config["test-every"] == 0:
            set_peft_model_state_dict(model, arrays.to_torch_state_dict())
            right = model(pixel_values=data["test.pixels"]).logits.argmax(1) == data["test.labels"]
            note = f"accuracy {right.float().mean():.1%}"
        print(f"Round {number}/{config['rounds']}: {note}", flush=True)

    start = ArrayRecord(get_peft_model_state_dict(model, save_embedding_layers=False))
    silos = len(data) // 2 - 1
    strategy = FedAvg(fraction_evaluate=0, min_train_nodes=silos, min_available_nodes=silos)
    strategy.start(grid, start, config["rounds"], evaluate_fn=test)
