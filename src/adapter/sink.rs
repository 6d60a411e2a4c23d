use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_sink::Sink;

use super::permit::PermitWait;
use crate::RateLimiter;

pin_project_lite::pin_project! {
    /// A sink that waits for a permit before it passes on each item.
    ///
    /// It buffers one item, and takes the permit when the inner sink is ready for that item. So an
    /// idle sink holds none.
    ///
    /// ```
    /// use atomic_limiter::{LeakyBucket, Limiter, Rate, adapter::ThrottledSink};
    /// use futures::SinkExt;
    ///
    /// # #[tokio::main(flavor = "current_thread")] async fn main() {
    /// let limiter = Limiter::new(LeakyBucket::new(Rate::per_second(500)));
    /// let mut sink = ThrottledSink::new(Vec::new(), &limiter);
    /// sink.send("hello").await.unwrap();
    /// assert_eq!(sink.get_ref(), &["hello"]);
    /// # }
    /// ```
    pub struct ThrottledSink<'a, S, L, T> {
        #[pin]
        sink: S,
        limiter: Arc<L>,
        wait: PermitWait<'a>,
        item: Option<T>,
    }
}

impl<'a, S: Sink<T>, L: RateLimiter + 'a, T> ThrottledSink<'a, S, L, T> {
    /// Throttles `sink`. [`ThrottledSink`] has an example.
    pub fn new(sink: S, limiter: L) -> Self {
        Self { sink, limiter: Arc::new(limiter), wait: PermitWait::default(), item: None }
    }

    /// The inner sink. [`ThrottledSink`] has an example.
    pub fn get_ref(&self) -> &S {
        &self.sink
    }
}

impl<'a, S: Sink<T>, L: RateLimiter + 'a, T> Sink<T> for ThrottledSink<'a, S, L, T> {
    type Error = S::Error;

    fn poll_ready(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        let mut this = self.project();
        if this.item.is_none() {
            return Poll::Ready(Ok(()));
        }
        ready!(this.sink.as_mut().poll_ready(context))?;
        if this.wait.poll_single_permit(this.limiter, context).is_pending() {
            // Earlier items must not lie in the inner sink's buffer during the wait.
            let _flushing = this.sink.poll_flush(context)?;
            return Poll::Pending;
        }
        Poll::Ready(this.item.take().map_or(Ok(()), |item| this.sink.start_send(item)))
    }

    fn start_send(self: Pin<&mut Self>, item: T) -> Result<(), S::Error> {
        let replaced = self.project().item.replace(item);
        assert!(replaced.is_none(), "`start_send` was called before `poll_ready` returned `Ready`");
        Ok(())
    }

    fn poll_flush(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), S::Error>> {
        ready!(self.as_mut().poll_ready(context))?;
        self.project().sink.poll_flush(context)
    }

    fn poll_close(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Result<(), S::Error>> {
        ready!(self.as_mut().poll_ready(context))?;
        self.project().sink.poll_close(context)
    }
}
