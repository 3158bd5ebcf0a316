import zipfile

import numpy as np
import pytest
import scipy.sparse

import rsjax
from rsjax import InputError, TooLargeError
from tests.io.outcomes import best_mean, outcomes, start, terminal

# A forest that is left to grow (action 0) or is cut (action 1), as (A, S, S) and (S, A).
P = np.array([[[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3])
R = np.array([[0.0, 0], [0, 1], [4, 2]])
PER_TRANSITION = np.repeat(R.T[:, :, None], 3, axis=2)
EXPECTED = {(s, a, to, R[s, a]): P[a, s, to] for a, s, to in np.argwhere(P).tolist()}


def sparse(matrices, kind=scipy.sparse.csr_matrix):
    return [kind(matrix) for matrix in matrices]


@pytest.fixture
def read(tmp_path):
    def read(options=None, **arrays):
        np.savez_compressed(tmp_path / "mdp.npz", **arrays)
        return rsjax.load(tmp_path / "mdp.npz", **({"horizon": 3} if options is None else options))

    return read


@pytest.mark.parametrize("transitions", [P, P.tolist(), sparse(P), np.array(sparse(P, scipy.sparse.coo_array), object)])
@pytest.mark.parametrize("rewards", [R, scipy.sparse.csr_matrix(R), PER_TRANSITION, sparse(PER_TRANSITION)])
def test_toolbox_arrays_dense_or_sparse(transitions, rewards):
    assert outcomes(rsjax.load((transitions, rewards), horizon=3)) == EXPECTED


def test_toolbox_rewards_by_state():
    assert best_mean(rsjax.load((P, [1, 0, 0]), horizon=3)) == 3


def test_a_large_sparse_model_is_never_made_dense():
    size = 100_000
    forward = scipy.sparse.csr_array((np.ones(size), (np.arange(size), (np.arange(size) + 1) % size)))
    mdp = rsjax.load(([forward], [2 * forward]), horizon=2)
    assert mdp.probability.shape == (1, size, 1, 1)
    assert mdp.lattice.atoms.tolist() == [4]


@pytest.mark.parametrize(
    ("pair", "message"),
    [
        ((P.swapaxes(0, 1), R), r"transitions\[0\] has shape \(2, 3\).*from_arrays"),
        ((P, R.T), r"rewards has shape \(2, 3\); it must be \(3,\), \(3, 2\)"),
        ((sparse(P * [[[1], [0], [1]]]), R), "state 1, action 0 sum to 0"),
        ((sparse(P * np.nan), R), r"transitions\[0\].* is nan"),
        ((sparse(P)[0], R), "one S × S matrix for each action"),
        ((1, 2), "one S × S matrix for each action"),
    ],
)
def test_bad_toolbox_arrays(pair, message):
    with pytest.raises(InputError, match=message):
        rsjax.load(pair, horizon=3)


def test_npz_in_each_layout(read):
    rows = np.array([[*key[:3], p, key[3]] for key, p in EXPECTED.items()]).T
    assert outcomes(read(P=P, R=R)) == EXPECTED
    assert outcomes(read(transitions=P.swapaxes(0, 1), rewards=R)) == EXPECTED
    assert (
        outcomes(read(**dict(zip(["state", "action", "next_state", "prob", "reward"], rows, strict=True)))) == EXPECTED
    )
    assert outcomes(read({}, transitions=[P.swapaxes(0, 1)] * 2, rewards=[0 * R, R]), step=1) == EXPECTED


def test_npz_with_as_many_states_as_actions_must_state_its_layout(read):
    cube = np.array([[[1.0, 0], [1, 0]], [[0, 1], [0, 1]]])
    with pytest.raises(InputError, match=r"mdp\.npz.*layout="):
        read(P=cube, R=np.zeros((2, 2)))
    assert (0, 1, 1, 0) in outcomes(read(P=cube, R=np.zeros((2, 2)), layout="action-first"))
    assert (0, 1, 0, 0) in outcomes(read(P=cube, R=np.zeros((2, 2)), layout="state-first"))


def test_npz_holds_its_own_settings_and_options_override_them(read):
    arrays = {"P": P, "costs": R, "horizon": 4, "discount": 0.5, "states": ["a", "b", "c"], "start": "b"}
    problem = read({}, **arrays, terminal=[False, False, True], features=np.ones((3, 2, 5)))
    mdp = problem.mdp
    assert (mdp.horizon, mdp.discount, mdp.labels.sense, start(mdp), terminal(mdp)) == (4, 0.5, "cost", {"b": 1}, ["c"])
    assert problem.features.shape == (3, 2, 5)
    mdp = read({"horizon": 2, "discount": 1, "start": "a"}, **arrays)
    assert (mdp.horizon, mdp.discount, start(mdp)) == (2, 1, {"a": 1})


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"P": P}, "give transitions, and rewards or costs"),
        ({"P": P, "rewrds": R}, "Did you mean 'rewards'"),
        ({"P": P, "R": R, "states": ["a", "b"]}, "states lists 2 ids"),
        ({"P": P, "R": R, "terminal": [0, 0, 1]}, "mask of type bool"),
        ({"P": P, "R": R * 1j}, "real numbers"),
        ({"P": np.array(sparse(P), object), "R": R}, "P holds Python objects, which are never unpickled"),
    ],
)
def test_bad_npz(read, arrays, message):
    with pytest.raises(InputError, match=message):
        read(**arrays)


def test_damaged_and_foreign_archives(tmp_path, monkeypatch):
    np.savez(path := tmp_path / "mdp.npz", P=P, R=R)
    whole = path.read_bytes()
    path.write_bytes(whole[:-40])
    with pytest.raises(InputError, match="damaged"):
        rsjax.load(path, horizon=3)
    with zipfile.ZipFile(tmp_path / "mdp.xlsx", "w") as workbook:
        workbook.writestr("xl/workbook.xml", "")
    with pytest.raises(InputError, match="save the sheet as CSV"):
        rsjax.load(tmp_path / "mdp.xlsx", horizon=3)
    path.write_bytes(whole)
    monkeypatch.setattr("rsjax.core.memory.memory_budget", lambda: 100)
    with pytest.raises(TooLargeError, match="to unpack"):
        rsjax.load(path, horizon=3)
