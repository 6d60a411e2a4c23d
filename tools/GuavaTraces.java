// Writes tests/it/data/guava.txt from the real Guava (Debian's libguava-java):
//
//   javac -cp /usr/share/java/guava.jar -d target/java tools/GuavaTraces.java
//   java -cp /usr/share/java/guava.jar:target/java \
//     com.google.common.util.concurrent.GuavaTraces > tests/it/data/guava.txt
//
// It is in Guava's package so that it can pass a stopwatch of its own.
package com.google.common.util.concurrent;

import java.util.Random;
import java.util.concurrent.TimeUnit;

public final class GuavaTraces {
  static final class Stopwatch extends RateLimiter.SleepingStopwatch {
    long now;
    long slept;

    @Override protected long readMicros() { return now; }

    // Recorded and not added to the time, so that bookings pile up as reservations do.
    @Override protected void sleepMicrosUninterruptibly(long micros) { slept = micros; }
  }

  public static void main(String[] arguments) {
    int[] rates = {2, 5, 7, 30, 100, 333};
    System.out.println("# Times are microseconds. take: permits, timeout, then the wait or -1 if refused.");
    for (int trace = 0; trace < 8; trace++) {
      Random random = new Random(trace);
      Stopwatch watch = new Stopwatch();
      int rate = rates[random.nextInt(rates.length)];
      boolean warming = trace % 2 == 1;
      long warmUp = 500_000L * (1 + random.nextInt(8));
      int coldFactor = trace < 4 ? 3 : trace * 2 - 8;
      RateLimiter limiter = warming
          ? RateLimiter.create(rate, warmUp, TimeUnit.MICROSECONDS, coldFactor, watch)
          : RateLimiter.create(rate, watch);
      System.out.println(warming ? "warming " + rate + " " + warmUp + " " + coldFactor : "bursty " + rate);
      for (int step = 0; step < 80; step++) {
        int choice = random.nextInt(10);
        if (choice == 0) {
          rate = rates[random.nextInt(rates.length)];
          limiter.setRate(rate);
          System.out.println("rate " + rate);
        } else if (choice < 4) {
          long idle = random.nextInt(choice == 1 ? 6_000_000 : 6_000_000 / rate);
          watch.now += idle;
          System.out.println("idle " + idle);
        } else {
          int permits = 1 + random.nextInt(4);
          long timeout = random.nextInt(3) * 2_000_003L / rate;
          boolean granted = limiter.tryAcquire(permits, timeout, TimeUnit.MICROSECONDS);
          System.out.println("take " + permits + " " + timeout + " " + (granted ? watch.slept : -1));
          // The gap straight after a refusal is where the two differ on purpose, so leave none.
          if (warming && !granted) {
            System.out.println("take 1 1000000000 " + limiter.reserve(1));
          }
        }
      }
    }
  }
}
