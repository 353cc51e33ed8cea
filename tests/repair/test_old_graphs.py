"""Patches for graphs that outlive their iteration."""

from .bench import repair


def test_tuple_state_is_detached_after_each_window_and_not_each_step(tmp_path):
    outcome = repair(
        tmp_path,
        """
        cell = nn.LSTMCell(2, 4)
        opt = torch.optim.SGD(cell.parameters(), 0.1)
        state = None
        for window in torch.randn(4, 3, 5, 2):
            loss = 0
            for x in window:
                state = cell(x, state)
                loss = loss + state[0].pow(2).mean()
            opt.zero_grad()
            loss.backward(retain_graph=True)
            opt.step()
    """,
    )
    assert outcome.changes == [
        "-loss.backward(retain_graph=True)",
        "+loss.backward()",
        "+state = tuple(part.detach() for part in state)",
    ], outcome.messages


def test_attribute_that_the_same_pass_uses_is_detached_only_afterwards(tmp_path):
    outcome = repair(
        tmp_path,
        """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.cell, self.head, self.h = nn.GRUCell(2, 4), nn.Linear(4, 1), torch.zeros(3, 4)

            def forward(self, x):
                self.h = self.cell(x, self.h)
                return self.head(self.h)

        net = Net()
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(4, 3, 2):
            opt.zero_grad()
            net(x).pow(2).mean().backward()
            opt.step()
    """,
    )
    assert outcome.changes == ["+net.h = net.h.detach()"], outcome.messages


def test_two_carriers_are_patched_together(tmp_path):
    outcome = repair(
        tmp_path,
        """
        a, b = nn.GRUCell(2, 4), nn.GRUCell(4, 4)
        opt = torch.optim.SGD([*a.parameters(), *b.parameters()], 0.1)
        low, high = torch.zeros(3, 4), torch.zeros(3, 4)
        for x in torch.randn(4, 3, 2):
            low = a(x, low)
            high = b(low, high)
            opt.zero_grad()
            high.pow(2).mean().backward()
            opt.step()
    """,
    )
    assert outcome.changes == ["+low, high = low.detach(), high.detach()"], outcome.messages


def test_buffer_written_in_place_stores_a_detached_value(tmp_path):
    outcome = repair(
        tmp_path,
        """
        net, memory = nn.Linear(4, 4), torch.zeros(6, 4)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for step in range(4):
            new = net(memory[[0, 1]] + 1).tanh()
            memory[[0, 1]] = new
            opt.zero_grad()
            new.sum().backward()
            opt.step()
    """,
    )
    assert outcome.changes == ["-memory[[0, 1]] = new", "+memory[[0, 1]] = new.detach()"], outcome.messages


def test_list_of_loss_terms_is_emptied(tmp_path):
    outcome = repair(
        tmp_path,
        """
        net = nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        terms = []
        for episode in torch.randn(4, 3, 2):
            for x in episode:
                terms.append(net(x).pow(2))
            opt.zero_grad()
            torch.cat(terms).sum().backward()
            opt.step()
    """,
    )
    assert outcome.changes == ["+terms.clear()"], outcome.messages


def test_list_is_not_emptied_when_another_would_fall_out_of_step(tmp_path):
    outcome = repair(
        tmp_path,
        """
        net = nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        terms, rewards = [], []
        for episode in torch.randn(4, 3, 2):
            for x in episode:
                terms.append(net(x).pow(2))
                rewards.append(float(x[0]))
            opt.zero_grad()
            sum(term * reward for term, reward in zip(terms, rewards)).backward()
            opt.step()
    """,
    )
    assert outcome.changes == [], outcome.messages


def test_sum_of_losses_starts_afresh(tmp_path):
    outcome = repair(
        tmp_path,
        """
        net = nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        total = 0
        for step, x in enumerate(torch.randn(8, 2)):
            total = total + net(x).pow(2).sum()
            if step % 2:
                opt.zero_grad()
                total.backward()
                opt.step()
    """,
    )
    assert outcome.changes == ["+total = 0"], outcome.messages


def test_computation_moves_into_the_loop_with_what_depends_on_it(tmp_path):
    outcome = repair(
        tmp_path,
        """
        raw = torch.zeros(3, requires_grad=True)
        scale = raw.exp()
        prior = torch.distributions.Normal(0.0, scale)
        opt = torch.optim.SGD([raw], 0.1)
        for x in torch.randn(4, 3):
            opt.zero_grad()
            (-prior.log_prob(x).sum()).backward()
            opt.step()
    """,
    )
    assert [line for line in outcome.changes if line[0] == "+"] == [
        "+scale = raw.exp()",
        "+prior = torch.distributions.Normal(0.0, scale)",
    ], outcome.messages


def test_penalty_from_before_the_loop_is_recomputed_and_not_detached(tmp_path):
    outcome = repair(
        tmp_path,
        """
        net = nn.Linear(2, 1)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        penalty = sum(p.pow(2).sum() for p in net.parameters())
        for x in torch.randn(4, 2):
            opt.zero_grad()
            (net(x).pow(2).sum() + 0.1 * penalty).backward()
            opt.step()
    """,
    )
    line = "penalty = sum(p.pow(2).sum() for p in net.parameters())"
    assert outcome.changes == [f"-{line}", f"+{line}"], outcome.messages


def test_value_that_may_be_a_constant_or_follow_the_weights_is_left_to_the_user(tmp_path):
    outcome = repair(
        tmp_path,
        """
        net = nn.Linear(2, 2)
        opt = torch.optim.SGD(net.parameters(), 0.1)
        mixing = net.weight.softmax(0)
        for x in torch.randn(4, 2):
            opt.zero_grad()
            (net(x) @ mixing).pow(2).sum().backward()
            opt.step()
    """,
    )
    assert outcome.changes == [], outcome.messages


def test_targets_of_an_untrained_teacher_are_detached(tmp_path):
    outcome = repair(
        tmp_path,
        """
        teacher, student, x = nn.Linear(2, 2), nn.Linear(2, 2), torch.randn(5, 2)
        opt = torch.optim.SGD(student.parameters(), 0.1)
        target = teacher(x).tanh()
        for step in range(4):
            opt.zero_grad()
            (student(x) - target).pow(2).sum().backward()
            opt.step()
    """,
    )
    assert outcome.changes[1:] == ["+target = teacher(x).tanh().detach()"], outcome.messages


def test_value_derived_in_the_constructor_becomes_a_property(tmp_path):
    outcome = repair(
        tmp_path,
        """
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.raw = nn.Parameter(torch.zeros(2))
                self.gain = self.raw.exp()

            def forward(self, x):
                return x * self.gain

        net = Scale()
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(4, 2):
            opt.zero_grad()
            net(x).sum().backward()
            opt.step()
    """,
    )
    assert outcome.changes == [
        "-self.gain = self.raw.exp()",
        "+@property",
        "+def gain(self):",
        "+return self.raw.exp()",
    ], outcome.messages


def test_cache_of_a_trained_value_is_removed(tmp_path):
    outcome = repair(
        tmp_path,
        """
        class Scale(nn.Module):
            def __init__(self):
                super().__init__()
                self.raw = nn.Parameter(torch.zeros(2))
                self.cached = None

            def gain(self):
                if self.cached is None:
                    self.cached = self.raw.exp()
                return self.cached

        net = Scale()
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(4, 2):
            opt.zero_grad()
            (x * net.gain()).sum().backward()
            opt.step()
    """,
    )
    assert [line for line in outcome.changes if line[0] == "+"] == ["+return self.raw.exp()"], outcome.messages
    assert "-self.cached = None" in outcome.changes


LOGGING = """
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 1))
    opt = torch.optim.SGD(net.parameters(), 0.1)
    total = 0
    for x in torch.randn(12, 2):
        loss = net(x).pow(2).mean()
        opt.zero_grad()
        loss.backward()
        opt.step()
        total += loss
"""


def test_sum_for_the_log_takes_a_number(tmp_path):
    assert repair(tmp_path, LOGGING).changes[1:] == ["+total += loss.item()"]


def test_sum_stays_a_tensor_where_later_code_needs_one(tmp_path):
    assert repair(tmp_path, LOGGING + "    print(total.item())\n").changes[1:] == ["+total += loss.detach()"]


def test_evaluation_loop_goes_under_no_grad(tmp_path):
    outcome = repair(
        tmp_path,
        """
        net = nn.Sequential(nn.Linear(2, 4), nn.Tanh())
        opt = torch.optim.SGD(net.parameters(), 0.1)
        for x in torch.randn(4, 2):
            opt.zero_grad()
            net(x).sum().backward()
            opt.step()
        outputs = []
        for x in torch.randn(30, 2):
            outputs.append(net(x))
    """,
    )
    assert "+with torch.no_grad():" in outcome.changes, outcome.messages
    assert "+for x in torch.randn(30, 2):" in outcome.changes
