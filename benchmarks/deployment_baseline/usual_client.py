"""A ClientApp as people usually write one: it loads the model and its data for each message.

It is given two favours: the adapter travels as one array, and only the rows used are decoded.
"""

import random
from pathlib import Path

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from peft import LoraConfig, get_peft_model
from PIL import Image
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from transformers import AutoModelForImageClassification

app = ClientApp()


@app.train()
def train(message, context):
    config, files = context.run_config, sorted(Path("/data").glob("*/*.png"))
    torch.manual_seed(0)
    base = AutoModelForImageClassification.from_pretrained(config["model"], num_labels=10)
    layers = ["q_proj", "v_proj", "query", "value"]
    lora = LoraConfig(r=config["rank"], target_modules=layers, modules_to_save=["classifier"])
    model = get_peft_model(base, lora)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    [received] = message.content["arrays"].to_numpy_ndarrays()
    if received.size > 1:  # in round 1 the server has no adapter yet
        vector_to_parameters(torch.tensor(received), weights)

    optimiser = torch.optim.AdamW(weights, lr=config["rate"])
    size = (config["resolution"],) * 2
    for _ in range(config["steps"]):
        batch = random.sample(files, config["batch-size"])
        pixels = np.stack([Image.open(file).convert("RGB").resize(size) for file in batch])
        images = torch.tensor(pixels).permute(0, 3, 1, 2) / 127.5 - 1
        labels = torch.tensor([int(file.parent.name) for file in batch])
        optimiser.zero_grad()
        model(pixel_values=images, labels=labels).loss.backward()
        optimiser.step()

    arrays = ArrayRecord([parameters_to_vector(weights).detach().numpy()])
    metrics = MetricRecord({"num-examples": len(files)})
    return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)
