import pytest
import torch

from kbgate.networks.encoders import ENCODERS, TextCnn
from kbgate.networks.layers import BiLstm

WIDTH = 12
LENGTHS = [1, 2, 4, 5, 9]  # the largest kernel size is 5


@pytest.fixture
def batch():
    """Random states and their mask. Padding positions hold large values."""
    torch.manual_seed(0)
    mask = torch.arange(11) < torch.tensor(LENGTHS)[:, None]
    return torch.randn(*mask.shape, WIDTH) * torch.where(mask, 1, 50)[..., None], mask


@pytest.mark.parametrize("with_gradients", [True, False])  # torch's attention uses a fused path without gradients
@pytest.mark.parametrize("name", ENCODERS)
def test_encoder_output_has_declared_width_and_ignores_padding(name, with_gradients, batch):
    states, mask = batch
    encoder = ENCODERS[name](WIDTH).eval()
    with torch.set_grad_enabled(with_gradients):
        batched = encoder(states, mask)
        unbatched = [
            encoder(states[None, row, :length], mask[None, row, :length]) for row, length in enumerate(LENGTHS)
        ]
    assert batched.shape == (len(LENGTHS), encoder.width)
    torch.testing.assert_close(batched, torch.cat(unbatched), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", sorted(set(ENCODERS) - {"cls"}))
def test_encoder_gradient_is_nonzero_exactly_on_unmasked_tokens(name, batch):
    states, mask = batch
    ENCODERS[name](WIDTH).eval()(states.requires_grad_(), mask).square().sum().backward()
    assert torch.equal(states.grad.any(-1), mask)


def test_cls_encoder_returns_first_state(batch):
    assert torch.equal(ENCODERS["cls"](WIDTH)(*batch), batch[0][:, 0])


def test_textcnn_max_pools_windows_and_zero_pads_short_text(batch):
    encoder = TextCnn(WIDTH)
    for states, length, actual in zip(batch[0], LENGTHS, encoder(*batch), strict=True):
        expected = []
        for kernel_size, layer in zip((3, 4, 5), encoder.filters, strict=True):
            padded = torch.cat([states[:length], torch.zeros(max(kernel_size - length, 0), WIDTH)])
            windows = [(layer.weight * window).sum((1, 2)) for window in padded.unfold(0, kernel_size, 1)]
            expected.append((torch.stack(windows) + layer.bias).relu().amax(0))
        torch.testing.assert_close(actual, torch.cat(expected))
    assert encoder.width == 300


def test_bilstm_matches_packed_torch_lstm(batch):
    states, mask = batch
    lstm, reference = BiLstm(WIDTH, 8), torch.nn.LSTM(WIDTH, 4, batch_first=True, bidirectional=True)
    backward_weights = {f"{name}_reverse": weight for name, weight in lstm.backward_lstm.state_dict().items()}
    reference.load_state_dict(lstm.forward_lstm.state_dict() | backward_weights)
    _, (final_states, _) = reference(
        torch.nn.utils.rnn.pack_padded_sequence(states, LENGTHS, True, enforce_sorted=False)
    )
    torch.testing.assert_close(lstm.get_final_states(lstm(states, mask), mask), torch.cat(list(final_states), 1))
