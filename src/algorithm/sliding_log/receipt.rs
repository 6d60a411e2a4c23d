//! A window's receipt: how much later than its own expiry the batch that a grant joined expires.
//!
//! It is a float with its bits inverted. So one whose low bits a tuple has replaced with ones, or
//! that is unknown, still gives a lower bound. Without a postponement its mantissa is free, and has the low
//! bits of the word that the grant left.

use crate::outcome::{RECEIPT_BITS, UNKNOWN_RECEIPT};

const MANTISSA_BITS: u32 = RECEIPT_BITS - 6;

/// The lowest bit is clear, unless a tuple has replaced it.
const WORD_MASK: u32 = (1 << MANTISSA_BITS) - 2;

#[inline(always)]
pub fn pack_word(word: u64) -> u32 {
    word as u32 & WORD_MASK | UNKNOWN_RECEIPT >> MANTISSA_BITS << MANTISSA_BITS
}

/// How far `word` is past the one in `receipt`, in the bits that it has.
pub fn measure_word(receipt: u32, word: u64) -> Option<u64> {
    (receipt == pack_word(receipt.into()))
        .then(|| ((word as u32).wrapping_sub(receipt) & WORD_MASK).into())
}

#[cold]
pub fn pack_postponement(nanos: u64) -> u32 {
    let value = nanos.saturating_add(1);
    let mantissa = value << value.leading_zeros() << 1 >> (u64::BITS - MANTISSA_BITS);
    UNKNOWN_RECEIPT - (value.ilog2() << MANTISSA_BITS | mantissa as u32)
}

pub fn unpack_postponement(receipt: u32) -> u64 {
    let code = UNKNOWN_RECEIPT - receipt;
    let mantissa = u128::from(code % (1 << MANTISSA_BITS) + (1 << MANTISSA_BITS));
    (mantissa << (code >> MANTISSA_BITS) >> MANTISSA_BITS) as u64 - 1
}
