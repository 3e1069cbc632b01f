"""`milepost export --as`: what `from_pretrained` loads computes what the trained model did."""

import copy
import io
import json
import os
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torch import nn

import milepost
from milepost.core.checkpoint.pretrained import description
from milepost.core.checkpoint.pretrained.folders import export_folder
from milepost.core.checkpoint.pretrained.processor import store_processor
from milepost.core.checkpoint.weights import WITH_AVERAGE
from tests.support.manual import blocks, commands

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's advice on these odd models.

IDS = torch.tensor([[3, 1, 4, 1, 5, 9], [2, 6, 5, 3, 5, 8]])
SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
LABELS = {0: "O", 1: "password", 2: "api_key"}
SECRET = "hf_" + "aB3" * 12


def gpt(kind=None, **settings):
    sizes = {"vocab_size": 20, "n_embd": 8, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    return (kind or transformers.GPT2LMHeadModel)(transformers.GPT2Config(**sizes | settings))


def classifier():
    labels = {"id2label": LABELS, "label2id": {label: number for number, label in LABELS.items()}}
    return transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES, **labels))


def t5():
    config = transformers.T5Config(vocab_size=20, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


def mixtral():
    """Its experts are one tensor in memory, and several in a file."""
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
    return transformers.MixtralForCausalLM(config)


def resized(model):
    model.resize_token_embeddings(23, mean_resizing=False)
    return model


def untied(model):
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def lora(model, **settings):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, **settings))


def train(model, name="a", state=None, processor=None, **options):
    """Two steps, each of which moves whatever is trained."""
    with milepost.start(name, state=state or {"model": model}, save_every=1, keep_last=3, **options) as run:
        store_processor(run.add_artifact, processor)
        for _ in run.steps(2):
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data.add_(torch.randn_like(parameter), alpha=0.2)
    return model


@torch.no_grad()
def outputs(model):
    more = {"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}
    return model.eval()(input_ids=IDS, **more)[0]


def load(kind, folder="out"):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


@pytest.fixture
def export(cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Or PEFT asks the hub for a tokenizer by the folder's name.

    def call(library, *more, reference="a", out="out"):
        outcome = cli("export", reference, out, "--as", library, *more)
        assert outcome.code == 0, outcome.err
        return outcome

    torch.manual_seed(0)
    return call


WHOLE = {
    "tied": gpt,
    "resized": lambda: resized(gpt()),
    "untied": lambda: untied(gpt()),
    "bfloat16": lambda: gpt().bfloat16(),
    "classifier": classifier,
    "encoder-decoder": t5,
    "untied encoder-decoder": lambda: untied(t5()),
    "converted keys": mixtral,
}


@pytest.mark.parametrize("kind", WHOLE)
def test_a_whole_model_loads_with_equal_outputs(export, kind):
    model = train(WHOLE[kind]())
    export("Transformers")
    loaded = load(type(model))
    assert outputs(loaded).dtype == model.dtype and torch.equal(outputs(loaded), outputs(model))
    assert loaded.num_parameters() == model.num_parameters()
    assert (loaded.config.id2label, loaded.config.label2id) == (model.config.id2label, model.config.label2id)


def with_trained_norm(base):
    model = lora(base, task_type="CAUSAL_LM")
    base.transformer.ln_f.requires_grad_()
    return model


def with_second_adapter(base):
    model = train(lora(base), "first")
    model.add_adapter("other", peft.LoraConfig(r=3, target_modules=["c_fc"]))
    model.set_adapter("other")
    return model


def without_wrapper(base):
    base.add_adapter(peft.LoraConfig(r=2, target_modules=["c_attn"]), "mine")
    return base


ON_VALUES = {"target_modules": ["value"]}
ADAPTED = {
    "lora": (gpt, lambda base: lora(base, task_type="CAUSAL_LM", bias="all")),
    "head": (classifier, lambda base: lora(base, task_type="SEQ_CLS", target_modules=["key", "value"], use_dora=True)),
    "on a tied weight": (gpt, lambda base: lora(base, target_modules=["wte"])),
    "copy of a tied weight": (t5, lambda base: lora(base, task_type="SEQ_2_SEQ_LM", modules_to_save=["lm_head"])),
    "resized": (gpt, lambda base: lora(resized(base))),
    "pissa": (gpt, lambda base: lora(base, init_lora_weights="pissa")),
    "oft": (classifier, lambda base: peft.get_peft_model(base, peft.OFTConfig(oft_block_size=4, **ON_VALUES))),
    "shira": (classifier, lambda base: peft.get_peft_model(base, peft.ShiraConfig(r=1, random_seed=1, **ON_VALUES))),
    "trained norm": (gpt, with_trained_norm),
    "second adapter": (gpt, with_second_adapter),
    "no wrapper": (gpt, without_wrapper),
}


@pytest.mark.parametrize("kind", ADAPTED)
def test_an_adapter_loads_onto_its_base_or_comes_merged(export, kind, tmp_path):
    build, adapt = ADAPTED[kind]
    original = build()
    original.save_pretrained(tmp_path / "base")
    model = train(adapt(type(original).from_pretrained(tmp_path / "base")))

    export("peft", out="adapter")
    if kind == "resized":
        resized(original)
    assert torch.equal(outputs(peft.PeftModel.from_pretrained(original, "adapter")), outputs(model))
    keys = safetensors.torch.load_file("adapter/adapter_model.safetensors")
    assert any(key.endswith("wte.weight") for key in keys) == (kind == "resized")
    assert not any(key.endswith(("c_attn.base_layer.weight", "c_proj.weight", "dense.weight")) for key in keys)
    if kind == "second adapter":
        assert json.loads(Path("adapter/default/adapter_config.json").read_text())["r"] == 2
    if kind == "no wrapper":
        assert torch.equal(outputs(peft.AutoPeftModel.from_pretrained("adapter")), outputs(model))

    export("transformers")
    torch.testing.assert_close(outputs(load(type(original))), outputs(model))


def test_the_manuals_lines_export_and_load_the_best_step(cli):
    gpt().save_pretrained("base")
    model = lora(transformers.AutoModelForCausalLM.from_pretrained("base"), task_type="CAUSAL_LM")
    seen = {}
    with milepost.start("a", state={"model": model}, save_every=1, best_metric="loss", keep_best=1) as run:
        for step in run.steps(3):
            nn.init.normal_(model.transformer.h[0].attn.c_attn.lora_B["default"].weight)
            seen[step] = outputs(model)
            run.log({"loss": abs(step - 2)})
    assert [cli(*words[1:]).code for words in commands("docs/how-to/checkpoints.md") if "--as" in words] == [0, 0]
    [snippet] = [one for one in blocks("docs/how-to/checkpoints.md", "python") if "AutoModelForCausalLM" in one]
    names = {"transformers": transformers, "peft": peft}
    exec(snippet, names)
    assert torch.equal(outputs(names["model"]), seen[2])


def test_an_adapter_that_was_saved_merged_is_not_merged_twice(export):
    model = train(lora(gpt()), "first")
    model.merge_adapter()
    train(model.requires_grad_(False))
    export("transformers")
    assert torch.equal(outputs(load(transformers.AutoModelForCausalLM)), outputs(model))


@pytest.mark.parametrize(
    ("build", "kind", "task"),
    [(gpt, peft.PromptEncoderConfig, "CAUSAL_LM"), (classifier, peft.PromptTuningConfig, "SEQ_CLS")],
)
def test_a_learned_prompt_is_an_adapter_that_cannot_be_merged(export, cli, build, kind, task):
    base = build()
    model = train(peft.get_peft_model(resized(copy.deepcopy(base)), kind(task_type=task, num_virtual_tokens=3)))
    assert "`--as peft`" in cli("export", "a", "out", "--as", "transformers").err
    export("peft")
    assert torch.equal(outputs(peft.PeftModel.from_pretrained(resized(base), "out")), outputs(model))


def test_an_adapter_of_any_module_is_exported(export, cli):
    base = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Linear(4, 5), nn.Sequential(nn.Linear(5, 2)))
    model = lora(copy.deepcopy(base), target_modules=r"0|2", modules_to_save=["3"])
    model(IDS[None].float())  # Which moves the norm's statistics.
    train(model)
    assert "derives from no model of Transformers" in cli("export", "a", "out", "--as", "transformers").err
    export("peft")
    loaded = peft.PeftModel.from_pretrained(base, "out")
    assert torch.equal(loaded.eval()(IDS[None].float()), model.eval()(IDS[None].float()))


def test_one_of_several_models_is_chosen_wherever_it_lies(export, cli):
    student = lora(gpt())
    teacher = transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False)
    holder = nn.ModuleDict({"student": nn.DataParallel(student), "teacher": teacher, "head": nn.Linear(2, 2)})
    holder.peft_config = student.peft_config["default"]  # As a Lightning module may keep it.
    train(holder, state={"task": nn.DataParallel(holder)})
    assert "'task.student', 'task.teacher'" in cli("export", "a", "out", "--as", "transformers").err
    assert "Did you mean 'task.teacher'" in cli("export", "a", "out", "--as", "peft", "--module", "taecher").err
    assert "has no adapter" in cli("export", "a", "out", "--as", "peft", "--module", "teacher").err
    export("peft", out="adapter")
    export("transformers", "--module", "teacher")
    assert torch.equal(outputs(transformers.AutoModel.from_pretrained("out")), outputs(teacher))


def test_a_subclass_becomes_the_librarys_class_if_its_weights_fit(export, cli):
    class Mine(transformers.GPT2LMHeadModel):
        pass

    model = train(gpt(Mine))
    export("transformers")
    assert torch.equal(outputs(load(transformers.AutoModelForCausalLM)), outputs(model))
    model.value_head = nn.Linear(8, 1)
    train(model, "b")
    assert "it has no value_head.weight" in cli("export", "b", "new/out", "--as", "transformers").err
    assert sorted(os.listdir()) == ["out", "runs"]
    export("transformers", "--module", "model.transformer", reference="b", out="inner")
    assert torch.equal(outputs(load(transformers.AutoModel, "inner")), outputs(model.transformer))
    adapted = train(lora(copy.deepcopy(model), target_modules=["c_attn", "value_head"]), "c")
    export("peft", reference="c", out="adapter")
    loaded = peft.PeftModel.from_pretrained(model, "adapter")
    assert torch.equal(outputs(loaded), outputs(adapted))
    assert torch.equal(loaded.value_head(torch.ones(8)), adapted.value_head(torch.ones(8)))


def test_each_checkpoint_has_the_configs_of_its_step_without_secrets(export, cli):
    model = gpt(hub_token=SECRET, password="hunter", anything=lambda: 0, pad_token_id=7, middle_token="▁<middle of it>")
    with milepost.start("a", state={"model": model}, save_every=1, keep_last=3) as run:
        for step in run.steps(3):
            model.generation_config.temperature = step / 2  # Without `do_sample`, which `save_pretrained` refuses.
            vars(model.config).pop("anything", None)
    for step in (1, 2):
        export("transformers", reference=f"a@{step}", out=str(step))
        loaded = load(transformers.AutoModelForCausalLM, str(step))
        assert loaded.generation_config.temperature == step / 2
    assert (loaded.config.pad_token_id, loaded.config.middle_token) == (7, "▁<middle of it>")
    stored = b"".join(file.read_bytes() for file in Path("runs/a/checkpoints").iterdir())
    assert b"pad_token_id" in stored and SECRET.encode() not in stored and b"hunter" not in stored
    compared = cli("diff", "a@1", "a@2")
    assert compared.code == 0 and "pretrained" not in compared.out


def test_the_tokenizer_comes_along_through_a_fork_and_an_exported_run(export, cli):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<unk>": 0, "end": 1, "password": 2}, "<unk>"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", api_key=SECRET)
    train(lora(gpt()), "same words", processor=tokenizer)
    export("peft", reference="same words")
    assert sorted(os.listdir("out")) == ["adapter_config.json", "adapter_model.safetensors"]
    train(lora(resized(gpt())), processor=tokenizer)
    train(lora(resized(gpt(resid_pdrop=0.3))), "b", fork="a@1")
    assert cli("export", "b", "b.h5").code == 0
    for library, reference in (("peft", "b"), ("transformers", "b.h5")):
        export(library, reference=reference, out=library)
        loaded = transformers.AutoTokenizer.from_pretrained(library)
        assert (loaded.eos_token, loaded.encode("password")) == ("end", [2])
        assert SECRET not in Path(library, "tokenizer_config.json").read_text()


def test_a_checkpoint_neither_imports_nor_writes_elsewhere(export, cli, monkeypatch, tmp_path):
    (tmp_path / "planted.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    model = lora(gpt(auto_map={"AutoModel": "planted.Model"}))
    vars(model.peft_config["default"]).update(megatron_config={"a": 1}, megatron_core="planted")
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name in ("../../escaped", str(tmp_path / "escaped"), "config.json"):
            archive.writestr(name, "no model")
    with milepost.start("a", state={"model": model}) as run:
        run.add_artifact("processor.zip", content.getvalue())
        list(run.steps(1))
    export("transformers")
    assert "auto_map" not in json.loads(Path("out/config.json").read_text())
    monkeypatch.setattr(description, "_library_class", lambda value: "pipeline")
    train(gpt(), "b")
    assert "no PreTrainedModel called 'pipeline'" in cli("export", "b", "other", "--as", "transformers").err
    assert sorted(os.listdir()) == ["out", "planted.py", "runs"]


def test_a_refusal_names_its_cause_and_leaves_all_as_it_was(export, cli, root, monkeypatch):
    train(gpt())
    Path("full").mkdir()
    Path("full/notes").write_text("mine")
    for cause, *words in (
        ("no empty folder", "a", "full", "--as", "transformers"),
        ("no empty folder", "a", "full/notes", "--as", "transformers"),
        ("keeps its own files", "a", "runs/a/checkpoints/out", "--as", "transformers"),
        ("has no adapter", "a", "out", "--as", "peft"),
        ("'transformers', 'peft'", "a", "out", "--as", "onnx"),
        ("needs --as", "a", "out"),
        ("describes no model", root / "a", "out", "--as", "transformers"),
    ):
        outcome = cli("export", *words)
        assert outcome.code == 2 and cause in outcome.err
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        assert "`peft` extra: pip install" in cli("export", "a", "out", "--as", "peft").err
    assert sorted(os.listdir()) == ["full", "runs", "store"]
    Path("full/notes").unlink()
    export("transformers", out="full")
    assert sorted(os.listdir("full")) == ["config.json", "generation_config.json", "model.safetensors"]


def test_a_model_that_cannot_be_described_is_still_saved(cli):
    model = gpt()
    model.generation_config = "odd"
    train(model)
    assert "could not be described" in cli("export", "a", "out", "--as", "transformers").err
    assert cli("export", "a", "out.safetensors").code == 0


@pytest.mark.soak
def test_a_model_that_ranks_share_is_exported_whole(export, launch_ranks):
    launch_ranks(2, "tests/support/ranked_pretrained.py").expect()
    wanted = torch.load("outputs.pt")
    export("peft", out="adapter")
    assert torch.equal(outputs(peft.AutoPeftModel.from_pretrained("adapter")), wanted)
    export("transformers")
    torch.testing.assert_close(outputs(load(transformers.AutoModelForCausalLM)), wanted)
    assert "lm_head.weight" not in safetensors.torch.load_file("out/model.safetensors")


def test_the_average_that_a_checkpoint_of_lightnings_has_is_exported(tmp_path):
    model = gpt()
    average = gpt()
    entry = SimpleNamespace(state_dict=average.state_dict, load_state_dict=lambda state: None)
    with milepost.start("a", state={"model": model, WITH_AVERAGE: entry}, root=tmp_path) as run:
        list(run.steps(1))
    export_folder(milepost.open(tmp_path)["a"].checkpoints[-1].path, tmp_path / "out", "transformers")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(loaded.state_dict(), average.state_dict(), rtol=0, atol=0)
