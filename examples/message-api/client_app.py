"""An ordinary ClientApp, which knows nothing of fmfl-flower. The fourth node is a free rider."""

import task
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

FREE_RIDER = 3

app = ClientApp()


@app.train()
def train(message, context):
    index = context.node_config["partition-id"]
    features, labels = task.partition(index, context.node_config["num-partitions"])
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    if index != FREE_RIDER:
        weights = task.fit(weights, features, labels)
    metrics = MetricRecord({"num-examples": len(labels)})
    content = RecordDict({"arrays": ArrayRecord([weights]), "metrics": metrics})
    return Message(content, reply_to=message)
