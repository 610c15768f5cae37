"""The networks, the losses, the optimiser and the curriculum, against independent formulas."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import distill_student as student
import teacher_sac as teacher
from evaluate import Attention, Policy, PolicySpec, describe, summarise


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def frames(*shape, size=84):
    return torch.randint(0, 256, (*shape, size, size, 3), dtype=torch.uint8)


def make_policy(cams=1, **options):
    return Policy(PolicySpec("teacher", "cube", cams, 16, **options), frames(cams))


def make_sac(**flags):
    sac = teacher.SAC(make_policy(), teacher.Args(**flags))
    optimizer = teacher.Muon(sac.parameters())
    optimizer.set_learning_rate(1e-3)
    batch = {
        "images": frames(4, 1),
        "next_images": frames(4, 1),
        "joints": None,
        "next_joints": None,
    }
    batch |= {"action": torch.randn(4, 5).sign(), "demonstrated": torch.tensor([1.0, 1, 0, 0])}
    batch["imitation"] = batch["demonstrated"]
    return (
        sac,
        optimizer,
        batch | {"reward": torch.tensor([0.0, 100, 190, 0]), "discount": torch.rand(4)},
    )


def moved(module, before):
    return [
        not torch.equal(a, b) for a, b in zip(module.parameters(), before.parameters(), strict=True)
    ]


@pytest.mark.parametrize("layout", ["standard", "compact"])
def test_the_encoder_has_twelve_convolutions_and_one_attention_layer(layout):
    kinds = [type(layer) for layer in make_policy(3, layout=layout).encoder.modules()]
    assert (kinds.count(nn.Conv2d), kinds.count(Attention)) == (12, 1)


@pytest.mark.parametrize("size", [32, 50, 64, 67, 84, 128])
@pytest.mark.parametrize("layout", ["standard", "compact"])
def test_any_image_size_gives_an_action(size, layout):
    action = make_policy(image_size=size, layout=layout).act(frames(2, 1, size=size).numpy())
    assert action.shape == (2, 5) and action.dtype == np.float32


def test_act_names_what_is_wrong_with_its_input():
    images = frames(1, 1).numpy()
    with pytest.raises(ValueError, match="float32"):
        make_policy().act(images.astype(np.float32))
    with pytest.raises(ValueError, match=r"\(N, 3, 84, 84, 3\)"):
        make_policy(3).act(images)
    with pytest.raises(ValueError, match="joint"):
        make_policy(joint_state=True).act(images)


def test_a_policy_refuses_float_frames_and_leaves_them_alone():
    images = frames(1, 1).float()
    before = images.clone()
    with pytest.raises(ValueError, match="uint8"):
        make_policy().eval()(images)
    assert torch.equal(images, before)


def test_a_policy_refuses_frames_or_joints_that_cannot_be_right():
    with pytest.raises(ValueError, match="84, 84"):
        make_policy()(frames(1, 1, size=86))  # the strides would hide the difference
    with pytest.raises(ValueError, match="joint"):
        make_policy(joint_state=True)(frames(1, 1))
    with pytest.raises(ValueError, match="finite"):
        make_policy(joint_state=True).act(frames(1, 1).numpy(), np.full((1, 7), np.nan))


def test_act_takes_flipped_and_read_only_arrays_tensors_and_lists():
    policy, images = make_policy(joint_state=True).eval(), frames(2, 1).numpy()
    expected = policy.act(images, np.zeros((2, 7)))
    images.flags.writeable = False
    np.testing.assert_allclose(policy.act(images[::-1], [[0] * 7] * 2), expected[::-1], atol=1e-5)
    np.testing.assert_allclose(policy.act(torch.tensor(images), torch.zeros(2, 7)), expected)


@pytest.mark.parametrize("joint_state", [False, True])
def test_joints_reach_a_policy_only_when_asked_for(joint_state):
    policy, images = make_policy(joint_state=joint_state), frames(1, 1).numpy()
    assert (
        np.array_equal(policy.act(images, np.zeros((1, 7))), policy.act(images, np.ones((1, 7))))
        != joint_state
    )


def test_attention_agrees_with_torchs():
    layer, tokens, context = Attention(8), torch.randn(2, 5, 8), torch.randn(2, 7, 8)
    query, memory = layer.query(layer.norm(tokens)), layer.norm(context)
    expected = tokens + nn.functional.scaled_dot_product_attention(
        query, layer.key(memory), layer.value(memory)
    )
    torch.testing.assert_close(layer(tokens, context), expected)


@pytest.mark.parametrize("fusion", ["concat", "cross-view"])
@pytest.mark.parametrize("changed", [0, 1])
def test_only_cross_view_attention_lets_each_view_read_the_other(fusion, changed):
    encoder, images, tokens = (
        make_policy(2, fusion=fusion).encoder.eval(),
        frames(1, 2).repeat(2, 1, 1, 1, 1),
        [],
    )
    images[1, changed] = 0
    encoder.squeeze.register_forward_pre_hook(
        lambda _, inputs: tokens.append(inputs[0][:, 1 - changed])
    )
    encoder(images, None)
    assert torch.allclose(*tokens[0], atol=1e-6) == (fusion == "concat")


def test_log_probabilities_agree_with_torchs_distributions():
    sac, features = make_sac()[0].double(), torch.randn(50, 64).double()
    action, log_prob, _ = sac.sample_action(features)
    mean, spread = sac.policy.actor(features).chunk(2, 1)
    gaussian = torch.distributions.Normal(mean, torch.exp(-5 + 7 * torch.sigmoid(2 * spread)))
    squashed = torch.distributions.TransformedDistribution(
        gaussian, torch.distributions.TanhTransform()
    )
    torch.testing.assert_close(log_prob, squashed.log_prob(action).sum(1), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("twin_q", "next_q"), [("mean", 0.4), ("min", 0.2)])
@pytest.mark.parametrize("soft_target", [False, True])
def test_the_critics_target(soft_target, twin_q, next_q):
    sac, _, batch = make_sac(soft_target=soft_target, gamma=0.9, twin_q=twin_q)
    sac.sample_action = lambda features: (torch.zeros(4, 5), torch.full((4,), 10.0), None)
    sac.target_critics.forward = lambda *_: torch.tensor([[0.2, 0.6]] * 4)
    sac.critics.forward = lambda *_: torch.tensor([[0.0, 1.0]] * 4)
    target = torch.tensor([0, 0.1, 0.19, 0]) + batch["discount"] * (
        next_q - 0.003 * 10 * soft_target
    )
    expected = torch.stack([(target**2).mean(), ((1 - target) ** 2).mean()])
    torch.testing.assert_close(sac.critic_loss(batch, None)[0], expected)


@pytest.mark.parametrize(("twin_q", "combine"), [("mean", np.mean), ("min", min)])
def test_the_actors_loss(twin_q, combine):
    sac, _, batch = make_sac(twin_q=twin_q, bc_weight=2, action_cost=0.5)
    action, log_prob, mean = torch.rand(4, 5), torch.randn(4) * 100, torch.rand(4, 5)
    sac.sample_action = lambda _: (action, log_prob, mean)
    sac.critics.forward = lambda _, tried: torch.stack([tried.sum(1), 5 * tried[:, 0]], 1)
    rows = []
    for i in range(4):
        q = combine([float(sum(action[i])), 5 * float(action[i, 0])])
        cloning = sum((mean[i] - batch["action"][i]) ** 2) / 5 if i < 2 else 0
        moving = sum(mean[i, :4] ** 2) / 4
        rows.append(float(0.003 * log_prob[i] - q + 2 * cloning + 0.5 * moving))
    assert sac.actor_loss(batch, None)[0].item() == pytest.approx(np.mean(rows), rel=1e-5)


def test_updates_move_the_actor_to_the_action_that_the_critics_prefer():
    sac, optimizer, batch = make_sac(bc_weight=0, margin_weight=0, action_cost=0)
    best = torch.tensor([0.5, -0.5, 0.2, -0.2, 0.7])
    sac.critic_loss = lambda _, features: (0 * features[0, :2], torch.zeros(2))
    sac.critics.forward = lambda _, action: -(action - best).square().sum(1)[:, None].expand(-1, 2)
    optimizer.set_learning_rate(3e-3)
    for _ in range(100):
        sac.update(optimizer, batch)
    assert (sac.policy(batch["images"])[0] - best).abs().max() < 0.2


@pytest.mark.parametrize(("entropy", "direction"), [(-3.0, 1), (2.0, -1)])
def test_the_temperature_rises_only_while_the_entropy_is_below_its_target(entropy, direction):
    sac, optimizer, batch = make_sac()
    log_prob = torch.tensor([-1.0, 1, -2, 2]) - entropy
    before = sac.log_alpha.item()
    expected = np.mean([-before * (value - 1) for value in log_prob.tolist()])  # SAC Eq. 18
    assert sac.temperature_loss(log_prob).item() == pytest.approx(expected)

    actor_loss = sac.actor_loss
    sac.actor_loss = lambda *inputs: (actor_loss(*inputs)[0], log_prob)
    sac.update(optimizer, batch)
    assert np.sign(sac.log_alpha.item() - before) == direction


def test_a_target_encoder_feeds_the_target_critics_and_follows_slowly():
    sac, optimizer, batch = make_sac(target_encoder=True)
    sac.update(optimizer, batch)
    before, seen = copy.deepcopy(sac), []
    sac.target_critics.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    sac.update(optimizer, batch)
    torch.testing.assert_close(seen[0], before.target_encoder(batch["next_images"]))
    expected = 0.98 * before.target_encoder.position + 0.02 * sac.policy.encoder.position
    torch.testing.assert_close(sac.target_encoder.position, expected, atol=1e-7, rtol=0)


def test_an_update_does_not_keep_the_last_ones_gradients():
    sac, optimizer, batch = make_sac()
    optimizer.set_learning_rate(0)
    gradients = []
    for _ in range(2):
        torch.manual_seed(0)
        sac.update(optimizer, batch)
        gradients.append(sac.policy.actor[0].weight.grad.clone())
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("steepness", "shortfall"), [(0.0, 0.03), (0.01, 0.02), (0.04, 0.0)])
def test_the_margin_loss_is_what_q_lacks_of_a_peak_at_the_demonstrated_action(steepness, shortfall):
    demonstrated = (torch.arange(8000) < 4000).float()
    batch = {
        "action": torch.ones(8000, 5),
        "demonstrated": demonstrated,
        "imitation": 0.5 * demonstrated,
    }

    def critics(_, action):
        return -steepness * (action - 1).square().sum(-1, keepdim=True).repeat_interleave(2, -1)

    expected = (
        0.5 * 2 * shortfall * 4 / 3
    )  # the imitation weight; two critics; the mean of (u - 1)^2 over -1..1
    loss = teacher.demonstration_margin_loss(critics, batch, torch.zeros(8000, 64))
    assert loss.item() == pytest.approx(expected, rel=0.03)


def test_the_margin_loss_trains_the_encoder_through_the_critics():
    sac, optimizer, batch = make_sac(margin_weight=1)
    before, critic_loss = copy.deepcopy(sac), sac.critic_loss
    sac.critic_loss = lambda *inputs: [0 * part for part in critic_loss(*inputs)]
    sac.update(optimizer, batch)
    assert (
        moved(sac.policy.encoder, before.policy.encoder)[0]
        and moved(sac.critics, before.critics)[0]
    )


def test_a_student_that_gains_joint_angles_starts_with_its_old_actions():
    earlier, later, images = (
        make_policy().eval(),
        make_policy(joint_state=True).eval(),
        frames(3, 1).numpy(),
    )
    student.start_from(earlier, later)
    np.testing.assert_allclose(later.act(images, np.ones((3, 7))), earlier.act(images), atol=1e-5)
    with pytest.raises(ValueError, match="joint_state True"):
        student.start_from(later, earlier)


def test_saturated_actions_leave_everything_finite():
    sac, optimizer, batch = make_sac(soft_target=True)
    sac.policy.actor[-1].bias.data[:5] = torch.tensor([50.0, -50, 50, -50, 50])
    assert all(loss.isfinite() for loss in sac.update(optimizer, batch).values())
    assert all(weight.isfinite().all() for weight in sac.parameters())


def test_an_update_moves_every_part():
    sac, optimizer, batch = make_sac()
    before = copy.deepcopy(sac)
    sac.update(optimizer, batch)
    assert all(moved(sac, before))
    old, new = before.target_critics.heads[0][0].weight, sac.critics.heads[0][0].weight
    torch.testing.assert_close(
        sac.target_critics.heads[0][0].weight, (1 - teacher.TAU) * old + teacher.TAU * new
    )


def test_without_the_critic_loss_only_the_actor_moves():
    sac, optimizer, batch = make_sac(margin_weight=0)
    before, critic_loss = copy.deepcopy(sac), sac.critic_loss
    sac.critic_loss = lambda *inputs: [0 * part for part in critic_loss(*inputs)]
    sac.update(optimizer, batch)
    assert not any(
        moved(sac.policy.encoder, before.policy.encoder) + moved(sac.critics, before.critics)
    )
    assert all(moved(sac.policy.actor, before.policy.actor))


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_muon_follows_torchs_on_a_matrix(shape):
    ours, theirs = (nn.Parameter(torch.full(shape, 0.1)) for _ in range(2))
    optimizer = teacher.Muon([ours, nn.Parameter(torch.zeros(3))], weight_decay=1)
    optimizer.set_learning_rate(0.1)
    reference = torch.optim.Muon(
        [theirs], lr=0.1, weight_decay=1, momentum=0.9, adjust_lr_fn="match_rms_adamw"
    )
    for gradient in torch.randn(3, *shape):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        optimizer.step()
        reference.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()  # bfloat16 rounding


def test_muon_skips_a_weight_that_has_no_gradient():
    used, unused, bias = (nn.Parameter(torch.ones(shape)) for shape in ((16, 16), (16, 16), 3))
    optimizer = teacher.Muon([used, unused, bias])
    optimizer.set_learning_rate(0.1)
    used.grad = torch.randn(16, 16)
    optimizer.step()
    assert (used != 1).all() and (unused == 1).all() and (bias == 1).all()


def test_a_restored_optimiser_carries_on_with_tensors_of_its_own():
    def make():
        weights = [nn.Parameter(torch.zeros(shape)) for shape in ((16, 16), 3)]
        return weights, teacher.Muon(weights)

    def step(weights, optimizer, seed):
        optimizer.set_learning_rate(0.1)
        for weight in weights:
            weight.data.zero_()
            weight.grad = torch.randn(weight.shape, generator=torch.manual_seed(seed))
        optimizer.step()
        return torch.cat([weight.detach().flatten() for weight in weights])

    first, second = make(), make()
    step(*first, seed=1)
    second[1].load_state_dict(first[1].state_dict())
    assert torch.equal(step(*first, seed=2), step(*second, seed=2))


@pytest.mark.parametrize(("error", "loss"), [(0.2, 0.2**2), (-0.5, 0.5**2), (1.5, 1.5 - 0.25)])
def test_the_smooth_action_loss_is_eq_5_for_small_errors_and_linear_beyond(error, loss):
    policy, images = make_policy(), frames(2, 1)
    batch = {"images": images, "joints": None, "teacher_features": None}
    batch["teacher_action"] = policy(images)[0].detach() + error
    distillation = student.Distillation(
        policy, student.Args(feat_loss="none", action_loss="smooth-l1")
    )
    assert distillation(batch)[0].item() == pytest.approx(loss, rel=1e-4)


def test_the_feature_losses():
    ours, theirs = torch.randn(6, 64), torch.randn(6, 64)

    def cosine(a, b):
        return float(a @ b / (a.norm() * b.norm()))

    pairs = [
        (cosine(ours[i], ours[j]) - cosine(theirs[i], theirs[j])) ** 2
        for i in range(6)
        for j in range(6)
    ]
    assert student.feature_loss("sim", ours, theirs).item() == pytest.approx(
        np.mean(pairs), rel=1e-4
    )
    assert student.feature_loss("mse", ours, theirs).item() == pytest.approx(
        ((ours - theirs) ** 2).sum() / 384
    )
    assert student.feature_loss("none", ours, theirs) == 0


@pytest.mark.parametrize(
    ("feat_loss", "wrong_actions", "moves"),
    [("none", 1, 1), ("mse", 0, 1), ("sim", 0, 1), ("none", 0, 0)],
)
def test_each_of_the_students_losses_reaches_its_encoder(feat_loss, wrong_actions, moves):
    policy, images = make_policy(), frames(4, 1)
    batch = {"images": images, "joints": None, "teacher_features": torch.randn(4, 64)}
    batch["teacher_action"] = policy(images)[0].detach() + wrong_actions
    loss, losses = student.Distillation(
        policy, student.Args(feat_loss=feat_loss, feat_weight=3, action_loss="mse")
    )(batch)
    loss.backward()
    assert policy.encoder.convolutions[0].weight.grad.any() == moves
    assert loss.item() == pytest.approx(wrong_actions + 3 * losses["losses/feature_loss"].item())


@pytest.mark.parametrize(
    "flags", [{}, student.PAPER, {"total_timesteps": 1000}, {"total_timesteps": 10**6}]
)
def test_the_linear_curriculum_is_full_within_a_third_of_the_run(flags):
    args = student.Args(**flags)
    spreads = [student.next_spread(args, 0, 0)]
    _, stage_episodes = student.curriculum_stages(args)
    assert stage_episodes == 50 or args.total_timesteps < 450 * args.episode_steps
    for _ in range(
        args.total_timesteps // 3 // (stage_episodes * args.episode_steps)
    ):  # at their longest
        spreads.append(student.next_spread(args, spreads[-1], 0))
    assert spreads == sorted(spreads) and spreads[-1] == pytest.approx(1) and spreads[0] <= 1 / 3


def test_the_adaptive_curriculum_follows_success_and_none_starts_full():
    adaptive = student.Args(curriculum="adaptive")
    assert (
        0 < student.next_spread(adaptive, 0.5, 0.1) < 0.5 < student.next_spread(adaptive, 0.5, 0.9)
    )
    assert student.next_spread(adaptive, 0, 0) > 0 and student.next_spread(adaptive, 1, 1) == 1
    assert student.next_spread(student.Args(curriculum="none"), 0, 0) == 1


@pytest.mark.parametrize("lifts", [0, 81, 100])
def test_the_interval_is_wilsons(lifts):
    score = summarise([8000.0] * lifts + [0.0] * (100 - lifts))
    rate, k = lifts / 100, 1.96**2 / 100  # its ends solve (p - rate)^2 = z^2 p (1 - p) / n
    assert score["success_interval"] == pytest.approx(
        sorted(np.roots([1 + k, -2 * rate - k, rate**2])), abs=1e-4
    )
    assert (score["success_rate"], score["mean_return"], score["episodes"]) == (
        rate,
        80 * lifts,
        100,
    )


def test_no_lift_gives_an_interval_from_plain_zero():
    assert all("interval 0.0% to" in describe(summarise([0.0] * n)) for n in range(1, 200))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_cuda_graph_draws_fresh_noise_and_tracks_eager_updates():
    device = torch.device("cuda")
    noisy = teacher.graphed(lambda batch: {"noise": torch.randn_like(batch["x"])}, device)
    assert (
        len({noisy({"x": torch.zeros((), device=device)})["noise"].item() for _ in range(8)}) == 8
    )

    def losses(wrap):
        torch.manual_seed(0)
        policy = make_policy().to(device)
        optimizer = teacher.Muon(list(policy.parameters()))

        def distill(batch):
            loss, losses = student.Distillation(policy, student.Args())(batch)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return losses

        update = wrap(distill, device)
        for step in range(12):
            optimizer.set_learning_rate(3e-4 * step)
            batch = {
                "images": frames(8, 1),
                "joints": torch.zeros(8, 7),
                "teacher_action": torch.rand(8, 5),
            }
            batch["teacher_features"] = torch.rand(8, 64)
            yield update({name: value.to(device) for name, value in batch.items()})[
                "losses/loss"
            ].item()

    assert list(losses(teacher.graphed)) == pytest.approx(
        list(losses(lambda update, _: update)), rel=0.03
    )
