use std::hash::{BuildHasher, Hash, Hasher};

/// The default hasher of a [`KeyedLimiter`](crate::KeyedLimiter): fast, randomly keyed for each
/// limiter, and made to resist chosen keys.
///
/// ```
/// use atomic_limiter::KeyHasher;
/// use std::hash::BuildHasher;
///
/// assert_ne!(KeyHasher::default().hash_one("ann"), KeyHasher::default().hash_one("ann"));
/// ```
#[derive(Clone, Debug)]
pub struct KeyHasher(ahash::RandomState);

impl Default for KeyHasher {
    fn default() -> Self {
        // Seeded by `std`, which needs no source of entropy to be chosen on any target.
        let random = std::hash::RandomState::new();
        let [a, b, c, d] = [0u8, 1, 2, 3].map(|index| random.hash_one(index));
        Self(ahash::RandomState::with_seeds(a, b, c, d))
    }
}

impl BuildHasher for KeyHasher {
    type Hasher = KeyHashState;

    #[inline]
    fn build_hasher(&self) -> KeyHashState {
        KeyHashState(self.0.build_hasher())
    }
}

pub struct KeyHashState(ahash::AHasher);

macro_rules! forward_writes {
    ($($method:ident: $input:ty),*) => {$(
        #[inline]
        fn $method(&mut self, input: $input) {
            self.0.$method(input);
        }
    )*};
}

impl Hasher for KeyHashState {
    forward_writes!(write: &[u8], write_u8: u8, write_u16: u16, write_u32: u32, write_u64: u64, write_u128: u128, write_usize: usize);

    #[inline]
    fn finish(&self) -> u64 {
        self.0.finish()
    }
}

/// Estimates a key's heap memory from the bytes that it feeds to a hasher.
pub(super) fn estimate_heap_bytes<K: Hash>(key: &K) -> usize {
    struct ByteCounter(usize);

    impl Hasher for ByteCounter {
        fn write(&mut self, bytes: &[u8]) {
            self.0 += bytes.len();
        }

        fn finish(&self) -> u64 {
            self.0 as u64
        }
    }

    if !std::mem::needs_drop::<K>() {
        return 0;
    }
    let mut counter = ByteCounter(0);
    key.hash(&mut counter);
    // With an allocator's header and rounding.
    (counter.0 + 8).next_multiple_of(16).max(32)
}
