"""`gradscope check` as a user runs it."""

PROGRAM = """
    import sys
    import torch
    import torch.nn.functional as F

    embed, head = torch.nn.Embedding(20, 8), torch.nn.Linear(8, 20)
    allowed = torch.ones(12, 12, dtype=torch.bool).tril(int(sys.argv[1]))
    optimizer = torch.optim.SGD([*embed.parameters(), *head.parameters()], lr=0.1)
    while True:
        tokens = torch.randint(20, (4, 13))
        h = embed(tokens[:, :-1])
        logits = head(F.scaled_dot_product_attention(h, h, h, attn_mask=allowed))
        optimizer.zero_grad()
        F.cross_entropy(logits.mT, tokens[:, 1:]).backward()
        optimizer.step()
        torch.save(head.state_dict(), "best.pt")
"""


def statuses(project):
    return {check["name"]: check["status"] for check in project.report()["checks"]}


def test_a_leak_fails_the_command_and_the_files_stay_as_they_were(project):
    project.write("train.py", PROGRAM)
    weights = project.write("best.pt", "mine")

    result = project.gradscope("check", "--max-iterations", "4", "train.py", "1")

    assert result.returncode == 1
    assert "warning[future-leak]" in result.stderr
    assert statuses(project)["causality"] == "failed"
    assert weights.read_text() == "mine"
    assert "later positions enter at train.py:11" in project.gradscope("report").stdout


def test_a_causal_model_passes(project):
    project.write("train.py", PROGRAM)

    result = project.gradscope("check", "-m", "train", "0")

    assert result.returncode == 0, result.stderr
    assert statuses(project)["causality"] == statuses(project)["sample mixing"] == "passed"


def test_a_script_that_fails_shows_its_error_and_passes_nothing(project):
    project.write("train.py", PROGRAM)

    result = project.gradscope("check", "train.py")

    assert result.returncode == 1
    assert "IndexError" in result.stderr
    assert set(statuses(project).values()) == {"inconclusive"}
