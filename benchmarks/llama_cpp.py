"""llama.cpp's server as a peer, on a float32 GGUF of a Llama-architecture model with SmolLM's tokenizer."""

import atexit
import json
import subprocess
import tempfile

import gguf
import httpx2
import torch

from tests.support.servers import free_port, wait_for


def write_gguf(model, path):
    config, tokenizer = model.network.config, model.vocabulary.tokenizer
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokenizer.convert_ids_to_tokens(range(len(tokenizer))))
    writer.add_token_types([3 if token in model.vocabulary.control_ids else 1 for token in range(len(tokenizer))])
    writer.add_token_merges(list(map(" ".join, json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"])))
    writer.add_bos_token_id(tokenizer.bos_token_id)
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_add_bos_token(False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.network.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbouring pairs, not halves
            weight = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class LlamaServer:
    def __init__(self, program, model, guide, schema_of):
        self.guide, self.schema_of, port = guide, schema_of, free_port()
        self.url = f"http://127.0.0.1:{port}"
        with tempfile.TemporaryDirectory() as folder:
            write_gguf(model, path := f"{folder}/model.gguf")
            options = ["-m", path, "--port", port, "-t", torch.get_num_threads(), "-c", 4096, "-np", 1]
            server = subprocess.Popen(
                [program, *map(str, options)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            atexit.register(server.kill)
            wait_for(self.is_ready)

    def is_ready(self):
        try:
            return httpx2.get(f"{self.url}/health").is_success
        except httpx2.TransportError:
            return False

    def complete(self, requests):
        def one(request):
            body = {"prompt": self.guide.prompt(request), "json_schema": self.schema_of(request.tools)}
            body |= {"temperature": 0, "n_predict": 128, "cache_prompt": True}
            text = httpx2.post(f"{self.url}/completion", json=body, timeout=600).json()["content"]
            return self.guide.read(request, "", text, finished=True)

        return list(map(one, requests))
