"""Uses a host through NVIDIA's client for the Open Inference Protocol: triton-client.py HOST:PORT."""

import json
import sys

import numpy
from tritonclient import http, utils

client = http.InferenceServerClient(sys.argv[1])
picture = numpy.zeros((4, 4, 3), numpy.uint8)
picture[:, 2:] = 255


def infer(model, output, binary, **options):
    given = http.InferInput("picture", picture.shape, "UINT8").set_data_from_numpy(picture, binary_data=binary)
    wanted = [http.InferRequestedOutput(output, binary_data=binary)]
    return client.infer(model, [given], outputs=wanted, **options).as_numpy(output).round().tolist()


try:
    infer("absent", "edges", True)
except utils.InferenceServerException as error:
    refusal = [error.status(), error.message()]

answers = {
    "up": [client.is_server_live(), client.is_server_ready(), client.is_model_ready("find-edges")],
    "absent_is_ready": client.is_model_ready("absent"),
    "server": client.get_server_metadata()["name"],
    "inputs": client.get_model_metadata("find-edges")["inputs"],
    "json": infer("find-edges", "edges", False),
    "binary": infer("find-edges", "edges", True, model_version="1"),
    "compressed": infer("find-edges", "edges", True, request_compression_algorithm="deflate"),
    "stage": infer("find-edges.grey", "grey", True),
    "refusal": refusal,
}
print(json.dumps(answers))
