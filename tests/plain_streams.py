"""The random streams in plain Python integers, one number at a time. It imports nothing from raykg."""

import hashlib
from functools import lru_cache

WORD = 2**32
COIN_SIDES = 2**30


@lru_cache(maxsize=1 << 16)
def philox(counter, key):
    """Philox4x32-7: four words for a counter of four words. The key's low word is its first."""
    x0, x1, x2, x3 = counter
    k1, k0 = divmod(key % 2**64, WORD)
    for _ in range(7):
        high0, low0 = divmod(0xD2511F53 * x0, WORD)
        high1, low1 = divmod(0xCD9E8D57 * x2, WORD)
        x0, x1, x2, x3 = high1 ^ x1 ^ k0, low1, high0 ^ x3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % WORD, (k1 + 0xBB67AE85) % WORD
    return x0, x1, x2, x3


def derive_key(purpose, *numbers):
    text = purpose + "".join(f",{number}" for number in numbers)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little", signed=True)


def word(stream, number):
    key, *where = stream
    return philox((number // 4, *where), key)[number % 4]


def is_rejected(bits, count):
    return bits * count % WORD < WORD % count


def draw(stream, number, count):
    """A stream's draw from range(count), by Lemire's method."""
    key, *where = stream
    bits = word(stream, number)
    while is_rejected(bits, count):
        key += 0x2545F4914F6CDD1D
        bits = philox((number, *where), key)[0]
    return bits * count // WORD


def permuted(key, place, n, index, rounds=8):
    """Entry `index` of a place's permutation of range(n)."""
    n_low = 16
    while n_low * n_low < n:
        n_low *= 2
    n_high = max(-(-n // n_low), 16)
    keys = [word((key, place, 0, 0), number) for number in range(rounds)]
    while True:
        high, low = divmod(index, n_low)
        for for_high, for_low in zip(keys[::2], keys[1::2]):
            high = (high + _hash16(low, for_high) * n_high // 2**16) % n_high
            low = (low + _hash16(high, for_low)) % n_low
        index = high * n_low + low
        if index < n:
            return index


def _hash16(digit, key):
    x = (digit ^ key) * 0x85EBCA6B % WORD
    return (x ^ x >> 15) * 0xC2B2AE35 % WORD >> 16


def alias_table(weights):
    """For each entity, the coin below which it is kept, and its alias. The last of each stack is paired first."""
    share = [weight * len(weights) / sum(weights) for weight in weights]
    table = [(COIN_SIDES, entity) for entity in range(len(share))]
    light = [entity for entity in range(len(share)) if share[entity] < 1]
    heavy = [entity for entity in range(len(share)) if share[entity] >= 1]
    while light and heavy:
        taker, giver = light.pop(), heavy[-1]
        table[taker] = round(share[taker] * COIN_SIDES), giver
        share[giver] -= 1 - share[taker]
        if share[giver] < 1:
            light.append(heavy.pop())
    return table
