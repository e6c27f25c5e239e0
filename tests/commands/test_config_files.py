"""--config, and the config.toml that a run writes."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest
from lmkit_cli.subcommands import SUBCOMMANDS

import lmkit
from tests.reference import command_of
from tests.support import SMALL, assert_same_weights, sentences, write_lines


def write_table(path):
    Path(path).parent.mkdir(exist_ok=True)
    write_lines(path, ["text,label", *(f"{x},{n % 2}" for n, x in enumerate(sentences(12)))])


def test_every_command_takes_it():
    for name in SUBCOMMANDS:
        assert any("--config" in each.opts for each in command_of(name).params)
        with pytest.raises(lmkit.LmkitError, match=r"cannot read --config absent\.toml"):
            getattr(lmkit, name)(config="absent.toml")


def test_paths_are_relative_to_the_file_and_flags_overrule_it(classifier, cli):
    write_table("project/new.csv")
    shutil.copytree(classifier, "project/clf")
    write_lines("new.csv", ["text", "a decoy"])
    options = ['model = "clf"', 'input = "new.csv"', 'output = "out.jsonl"', "top_k = 2"]
    write_lines("project/predict.toml", options)
    cli("predict --config project/predict.toml --top-k 1")
    lines = Path("project/out.jsonl").read_text().splitlines()
    assert [len(json.loads(line)["scores"]) for line in lines] == [1] * 12

    write_lines("project/score.toml", ['sys = "out.jsonl"', 'ref = ["new.csv"]', "json = true"])
    printed = json.loads(cli("score --config project/score.toml").out)
    assert (
        printed
        == lmkit.score(config="project/score.toml")
        == lmkit.score(sys="project/out.jsonl", ref="project/new.csv")
    )
    write_lines("project/convert.toml", ['source = "clf"', 'dest = "copy"'])
    assert lmkit.convert(config="project/convert.toml") == Path("project/copy")
    assert "also the input" in cli.fails(
        "predict --config project/predict.toml --output project/predict.toml --overwrite"
    )


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["seed = 2", "max-updat = 3"], "x.toml, line 2: this command has no option 'max-updat'"),
        (["max-updat = 3"], "Did you mean 'max-update'?"),
        (["", 'lr = "fast"'], "line 2: --lr takes a value of type float"),
        (["max-update = true"], "--max-update takes a value of type int"),
        (["max-update = 0"], "line 1: --max-update must be at least 1"),
        (["epochs = 1", "max_epoch = 2"], "line 2: --max-epoch is set twice"),
        (["[training]", "lr = 1"], "no [training] above them"),
        (["lr: 1"], "not valid TOML in UTF-8: Expected '=' after a key"),
        (["[sweep]", "lrr = [1, 2]"], "Did you mean 'lr'?"),
    ],
)
def test_mistakes_name_their_place(lines, message, cli):
    assert message in cli.fails("pretrain --config", write_lines("x.toml", lines))


def test_spellings_that_users_write(corpus, cli):
    text = (
        f'\ufeffdata = "{corpus}"\r\nArch = "gpt-tiny"\r\nepochs = 1\r\nadam_betas = [0.8, 0.9]\r\n'
    )
    Path("x.toml").write_text(text + "no-bias-correction = true\r\ndry-run = true\r\n")
    options = json.loads(cli("pretrain --config x.toml --json", SMALL).out)["options"]
    assert (options["max_epoch"], options["adam_betas"]) == (1, "0.8,0.9")
    assert options["bias_correction"] is False


def test_a_run_repeats_from_its_config_after_a_move(pretrained, cli, monkeypatch):
    write_table("old/train.csv")
    shutil.copytree(pretrained("bert"), "old/start")
    monkeypatch.chdir("old")
    options = "--lora-rank 2 --lora-targets query,key --no-bias-correction --seed 7 --max-update 4"
    cli("finetune --task classification --model start --train train.csv --save-dir a/run", options)
    monkeypatch.chdir("..")
    Path("old").rename("new")
    assert "is finished" in cli("finetune --config new/a/run/config.toml").err
    cli("finetune --config new/a/run/config.toml --save-dir again")
    adapters = (Path(x, "checkpoint_last/adapter.safetensors") for x in ("new/a/run", "again"))
    assert len({path.read_bytes() for path in adapters}) == 1


def test_a_mixture_repeats_and_so_does_the_recorded_command(corpus, cli):
    for name in "ab":
        shutil.copytree(corpus, name)
    first = {"arch": "bart-tiny", "layers": 1, "width": 32, "noise": ["mask", "rotate"]}
    lmkit.pretrain("a:0.7,b:0.3", **first, max_update=3, mask_whole_words=False, save_dir="one")
    assert tomllib.loads(Path("one/config.toml").read_text())["data"] == "../a:0.7,../b:0.3"
    lmkit.pretrain(config="one/config.toml", save_dir="two")
    (session,) = lmkit.inspect("one").data["sessions"]
    cli(session["command"].removeprefix("lmkit "), "--save-dir three")
    assert_same_weights("one", "two")
    assert_same_weights("one", "three")


def test_a_users_config_in_the_save_folder_stays(corpus, cli):
    Path("run").mkdir()
    own = ["# mine", f'data = "{corpus}"', 'arch = "gpt-tiny"', 'save-dir = "."', "max-update = 2"]
    cli("pretrain", SMALL, "--config", write_lines("run/config.toml", own))
    assert Path("run/config.toml").read_text().splitlines() == own
    cli("pretrain --config run/lmkit-config.toml --save-dir again")
    assert_same_weights("run", "again")

    edited = (
        Path("again/config.toml").read_text().replace("max-update = 2", "max-update = 3 # more")
    )
    Path("again/config.toml").write_text(edited)
    cli("pretrain --config again/config.toml")
    assert Path("again/config.toml").read_text() == edited
    assert "A repeat will differ: from update 3 on" in Path("again/lmkit-config.toml").read_text()


@pytest.mark.hub
def test_a_hub_model_is_pinned_and_no_key_is_recorded(hub, cli, monkeypatch):
    name = hub("sentence-transformers/all-MiniLM-L6-v2")
    secrets = {"WANDB_API_KEY": "secret-one", "LMKIT_API_KEY": "secret-two"}
    for variable, value in secrets.items():
        monkeypatch.setenv(variable, value)
    monkeypatch.setattr("sys.argv", ["script.py", "--token", "secret-three"])
    write_table("train.csv")
    options = "--task classification --train train.csv --keep-layers 1 --max-update 1"
    cli("finetune --model", name, options)
    pinned = tomllib.loads(Path("checkpoints/config.toml").read_text())["model"]
    assert pinned == lmkit.load("checkpoints").bundle.origin != name
    cli("finetune --config checkpoints/config.toml --max-update 2")
    cli("finetune --model", name, options, "--max-update 3")
    assert pinned in cli("inspect checkpoints").out
    records = [
        x for x in Path("checkpoints").rglob("*") if x.suffix in (".json", ".toml", ".jsonl")
    ]
    assert not any("secret-" in path.read_text() for path in records)
