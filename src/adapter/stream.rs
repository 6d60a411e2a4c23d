use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;

use super::permit::PermitWait;
use crate::RateLimiter;

pin_project_lite::pin_project! {
    /// A stream that waits for a permit before it yields each item.
    ///
    /// The permit is taken once the item has arrived, so an idle stream holds none.
    ///
    /// ```
    /// use atomic_limiter::{LeakyBucket, Limiter, Rate, adapter::ThrottledStream};
    /// use futures::{StreamExt, stream};
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let limiter = Limiter::new(LeakyBucket::new(Rate::per_second(500)));
    /// let mut pages = ThrottledStream::new(stream::iter(1..=3), limiter);
    /// assert_eq!(pages.next().await, Some(1));
    /// let (rest, _held_item) = pages.into_inner();
    /// assert_eq!(rest.count().await, 2);
    /// # }
    /// ```
    pub struct ThrottledStream<'a, S: Stream, L> {
        #[pin]
        stream: S,
        limiter: Arc<L>,
        wait: PermitWait<'a>,
        item: Option<S::Item>,
    }
}

impl<S: Stream, L: RateLimiter> ThrottledStream<'_, S, L> {
    /// Throttles `stream`. [`ThrottledStream`] has an example.
    pub fn new(stream: S, limiter: L) -> Self {
        Self { stream, limiter: Arc::new(limiter), wait: PermitWait::default(), item: None }
    }

    /// The stream, and the item that was waiting for a permit. [`ThrottledStream`] has an example.
    pub fn into_inner(self) -> (S, Option<S::Item>) {
        (self.stream, self.item)
    }
}

impl<'a, S: Stream, L: RateLimiter + 'a> Stream for ThrottledStream<'a, S, L> {
    type Item = S::Item;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<S::Item>> {
        let this = self.project();
        if this.item.is_none() {
            let Some(item) = ready!(this.stream.poll_next(context)) else {
                return Poll::Ready(None);
            };
            *this.item = Some(item);
        }
        this.wait.poll_single_permit(this.limiter, context).map(|()| this.item.take())
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let ((lower, upper), held_count) =
            (self.stream.size_hint(), usize::from(self.item.is_some()));
        (lower.saturating_add(held_count), upper.and_then(|upper| upper.checked_add(held_count)))
    }
}
