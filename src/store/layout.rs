//! From a policy to its members: one, or two to four for a tuple.

use super::member::{Context, Member, MemberStore};
use super::{Attempt, MAX_MEMBERS, ReadTime, SinglePolicy};
use crate::algorithm::{Algorithm, InlineAlgorithm, Origin, any::AnyAlgorithm};
use crate::clock::{Clock, Timeline};
use crate::state::Retired;

/// What a store needs of a policy's type. It keeps [`Policy`](crate::Policy) closed.
pub trait PolicyLayout: Copy {
    type Members: Send + Sync + 'static;

    /// At most [`MAX_MEMBERS`]. Every `index` below is less.
    const COUNT: usize;

    fn get_member_algorithm(&self, index: usize) -> AnyAlgorithm;

    fn from_algorithms(get_algorithm: impl Fn(usize) -> AnyAlgorithm) -> Option<Self>;

    /// The algorithm, if the policy's whole state is one word.
    #[inline(always)]
    fn as_inline(&self) -> Option<InlineAlgorithm<'_>> {
        None
    }

    /// The policy for a limiter on this timeline. Every policy that a store is given has been bound.
    fn bind_timeline(self, timeline: &Timeline<impl Clock>) -> Self;

    fn create_members<'a>(&self, now: u64, origin: impl Fn(usize) -> Origin<'a>) -> Self::Members;

    fn get_member(members: &Self::Members, index: usize) -> &dyn Member;

    fn load_policy(members: &Self::Members, time: ReadTime) -> Result<Self, Retired>;

    fn is_policy_of(&self, members: &Self::Members, time: ReadTime) -> bool;

    fn store_policy(&self, members: &Self::Members, context: Context) -> Result<(), Retired>;

    /// [`MemberStore::take_grown_member`], unless it is a tuple, whose racing callers could not roll back.
    #[cfg(feature = "keyed")]
    fn take_grown_members(members: &Self::Members, now: u64) -> Option<Self::Members>;

    /// [`MemberStore::fits_now`] for every member.
    fn fits_now(members: &Self::Members, permits: u64, now: Option<u64>) -> bool;

    /// [`MemberStore::attempt_request`] for one member.
    fn attempt_request(
        members: &Self::Members,
        index: usize,
        permits: u64,
        has_blocks: bool,
        time: impl Fn() -> u64 + Copy,
    ) -> Attempt;
}

/// `$select` is the field of `$policy` that holds the member at `$index`, if it is a tuple.
macro_rules! implement_layout {
    ($policy:ty, $($P:ident $index:tt $(.$select:tt)?),+; $($extra:item)?) => {
        #[allow(unused_parens, clippy::needless_question_mark)]
        impl<$($P: SinglePolicy),+> PolicyLayout for $policy {
            type Members = ($(MemberStore<$P>,)+);

            const COUNT: usize = [$($index),+].len();

            $($extra)?

            fn get_member_algorithm(&self, index: usize) -> AnyAlgorithm {
                [$((*self$(.$select)?.get_algorithm()).into()),+][index]
            }

            fn from_algorithms(get_algorithm: impl Fn(usize) -> AnyAlgorithm) -> Option<Self> {
                Some(($($P::from_algorithm(get_algorithm($index))?),+))
            }

            #[inline(always)]
            fn bind_timeline(self, timeline: &Timeline<impl Clock>) -> Self {
                ($(self$(.$select)?.bind_member(|| timeline.get_wall_clock())),+)
            }

            #[inline]
            fn create_members<'a>(&self, now: u64, origin: impl Fn(usize) -> Origin<'a>) -> Self::Members {
                const { assert!(Self::COUNT <= MAX_MEMBERS) };
                ($(MemberStore::new(&self$(.$select)?, now, origin($index)),)+)
            }

            #[inline(always)]
            fn get_member(members: &Self::Members, index: usize) -> &dyn Member {
                [$(&members.$index as &dyn Member),+][index]
            }

            #[inline]
            fn load_policy(members: &Self::Members, time: ReadTime) -> Result<Self, Retired> {
                Ok(($(members.$index.read_policy(time, $P::clone)?),+))
            }

            #[inline(always)]
            fn is_policy_of(&self, members: &Self::Members, time: ReadTime) -> bool {
                $(matches!(members.$index.read_policy(time, |own| *own == (*self)$(.$select)?), Ok(true)))&&+
            }

            fn store_policy(&self, members: &Self::Members, context: Context) -> Result<(), Retired> {
                $(members.$index.set_policy(&self$(.$select)?, context)?;)+
                Ok(())
            }

            #[cfg(feature = "keyed")]
            fn take_grown_members(members: &Self::Members, now: u64) -> Option<Self::Members> {
                (Self::COUNT == 1).then(|| Some(($(members.$index.take_grown_member(now)?,)+)))?
            }

            #[inline(always)]
            fn fits_now(members: &Self::Members, permits: u64, now: Option<u64>) -> bool {
                $(members.$index.fits_now(permits, now))&&+
            }

            #[inline(always)]
            fn attempt_request(members: &Self::Members, index: usize, permits: u64, has_blocks: bool, time: impl Fn() -> u64 + Copy) -> Attempt {
                match index {
                    $($index => members.$index.attempt_request(permits, has_blocks, time),)+
                    _ => unreachable!("the index is below `COUNT`"),
                }
            }
        }
    };
}

implement_layout!(A, A 0;
    #[inline(always)]
    fn as_inline(&self) -> Option<InlineAlgorithm<'_>> {
        self.get_algorithm().as_inline()
    }
);
implement_layout!((A, B), A 0 .0, B 1 .1;);
implement_layout!((A, B, C), A 0 .0, B 1 .1, C 2 .2;);
implement_layout!((A, B, C, D), A 0 .0, B 1 .1, C 2 .2, D 3 .3;);
