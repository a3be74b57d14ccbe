"""A tokenizer with a token for each ASCII character, so that tests can count tokens by eye."""

from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, processors
from transformers import PreTrainedTokenizerFast

from mpt.data.tokenizer import Tokenizer

BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% if tools %}[{{ tools[0].name }}]{% endif %}{{ mood }}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def tiny_tokenizer(frame="<s> $A", template=TEMPLATE, **options):
    pieces = ["<s>", "</s>", "<unk>", "\n", *map(chr, range(32, 127))]
    backend = Backend(models.BPE({piece: i for i, piece in enumerate(pieces)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(frame, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    options = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "chat_template": template} | options
    return Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, **options))


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}
