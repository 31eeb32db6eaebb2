import pytest

LOSSES = [{"loss": loss} for loss in (10.93393, 9.42134, 8.01234)]
EXPORTS = {
    "run-a-tag-train_loss.csv": "Wall time,Step,Value\n1.7e9,1,10.93393\n1.7e9,2,9.42134\n1.7e9,3,8.01234\n",
    "tensorboard.csv": "Wall time,Step,Value\n1.7e9,3,8.01234\n1.7e9,2,9.42134\n1.7e9,1,10.93393",
    "wandb.csv": '"Step","train/global_step","run-1 - train/loss","run-1 - train/loss__MIN"\n'
    '"0","1","10.93393","1"\n"1","2","9.42134","1"\n"2","2","",""\n"3","3","8.01234","1"',
    "excel.csv": "\ufeffsep=;\r\nMy run;;\r\n\r\nStep;Loss;\r\n1;10,93393;\r\n2,0;9,42134;\r\n;;\r\n3;8,01234;\r\n",
    "pasted.tsv": "step\t lm loss \n1\t10.93393\n2\t 9.42134\n3\t8.01234\n".encode("utf-16"),
    "pandas.csv": ",step,train_loss\n0,1.0,10.93393\n1,2.0,9.42134\n2,3.0,8.01234\n",
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports(files, diff, name):
    result = diff(files.log("raw", "a", LOSSES), files.write(name, EXPORTS[name]))
    assert (result["status"], result["compared"], result["max_error"], result["evidence"]) == (0, 3, 0, "rounded")


def test_tensorboard_exports_one_term_a_file(files, diff):
    for side, norm in (("a", 1.5), ("b", 2.5)):
        files.write(f"{side}/run-x-tag-train_loss.csv", "Wall time,Step,Value\n0,1,2.5\n")
        files.write(f"{side}/run-x-tag-train_grad_norm.csv", f"Wall time,Step,Value\n0,1,{norm}\n")
    assert diff(files.path("a"), files.path("b"))["findings"][0]["tensor"] == "grad_norm"


def test_an_empty_cell_may_be_a_nan(files, follow):
    a, b = (files.write(name, "step,loss\n1,2.5\n2,\n3,1.5\n") for name in "ab")
    assert follow(a, b)["compared"] == 2


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step,loss,lr\n1,2.5,0.1\n2,1", "line 3: truncated"),
        ('step,loss\n1,"2,500"\n', "decimals or thousands"),
        ("step,loss\n1,2,5\n", "it has 3 cells"),
        ("step,loss\n1,#DIV/0!\n", "expected a number"),
        ("step,one - loss,two - loss\n1,2.5,2.6\n", "are these two runs?"),
    ],
)
def test_a_doubtful_table(files, refusal, text, cause):
    assert cause in refusal(files.write("a.csv", text), files.write("b.csv", text))
