package croupier.yarn;

import java.io.IOException;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Iterator;
import java.util.LinkedHashSet;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.TimeUnit;
import java.util.function.BooleanSupplier;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Sends each application's secret and end to croupier from one thread, and retries while croupier is unavailable.
 *
 * <p>The secrets of running applications are repeated, because croupier may have restarted without those that it must
 * not store, and because it drops a secret that has neither an executor nor a recent repetition.
 */
final class AppReporter {
  private static final Logger LOG = LoggerFactory.getLogger(AppReporter.class);
  private static final long REPEAT_INTERVAL_MS = 5000;
  private static final long RETRY_INTERVAL_MS = 250;
  /** The longest wait of a caller for its report. The NodeManager dispatches no other event meanwhile. */
  private static final long DELIVERY_TIMEOUT_MS = 1000;
  /** Further ends are dropped while croupier is unavailable. It detects them from the deleted directories. */
  private static final int MAX_PENDING_APPS = 10_000;

  private final Thread thread = new Thread(this::sendReports, "croupier-reporter");

  // The monitor of this object guards the fields below.
  private final Map<String, byte[]> runningApps = new HashMap<>();
  /** The applications to report, oldest first. Those that are not running have ended. */
  private final Set<String> pendingApps = new LinkedHashSet<>();
  /** The application whose request is in progress, or null. */
  private String currentApp;
  /** Null while croupier is not running. */
  private AdminClient client;
  private boolean hasFailed;

  void start() {
    thread.setDaemon(true);
    thread.start();
  }

  /** Waits briefly for the pending reports, then stops the thread. */
  synchronized void stop() {
    waitForDelivery(() -> pendingApps.isEmpty() && currentApp == null);
    thread.interrupt();
  }

  /** Sends further reports to {@code newClient}, starting with all secrets. Null suspends them. */
  synchronized void setClient(AdminClient newClient) {
    client = newClient;
    pendingApps.addAll(runningApps.keySet());
    notifyAll();
  }

  /** Waits briefly until croupier has a new secret, so that the container can authenticate as soon as it starts. */
  synchronized void reportStart(String appId, byte[] serviceData) {
    if (Arrays.equals(runningApps.put(appId, serviceData), serviceData)) return;
    pendingApps.add(appId);
    notifyAll();
    waitForDelivery(() -> !pendingApps.contains(appId) && !appId.equals(currentApp));
  }

  /** Does not wait. */
  synchronized void reportEnd(String appId) {
    runningApps.remove(appId);
    if (pendingApps.size() < MAX_PENDING_APPS) pendingApps.add(appId);
    notifyAll();
  }

  private void waitForDelivery(BooleanSupplier isDelivered) {
    long deadline = getTimeMs() + DELIVERY_TIMEOUT_MS;
    try {
      while (client != null && !hasFailed && !isDelivered.getAsBoolean() && getTimeMs() < deadline) {
        wait(Math.max(1, deadline - getTimeMs()));
      }
    } catch (InterruptedException error) {
      Thread.currentThread().interrupt();
    }
  }

  private void sendReports() {
    try {
      while (true) {
        long deadline = getTimeMs() + REPEAT_INTERVAL_MS;
        while (getTimeMs() < deadline) sendNextReport(deadline);
        synchronized (this) {
          pendingApps.addAll(runningApps.keySet());
        }
      }
    } catch (InterruptedException stopped) {
      LOG.debug("Stopped reporting applications");
    }
  }

  /** Sends the oldest pending report. If there is none, waits for a change or for {@code deadline}. */
  private void sendNextReport(long deadline) throws InterruptedException {
    AdminClient target;
    String appId;
    byte[] serviceData;
    synchronized (this) {
      if (client == null || pendingApps.isEmpty()) {
        wait(Math.max(1, deadline - getTimeMs()));
        return;
      }
      Iterator<String> oldest = pendingApps.iterator();
      appId = oldest.next();
      oldest.remove();
      currentApp = appId;
      serviceData = runningApps.get(appId);
      target = client;
    }
    try {
      if (serviceData == null) {
        target.removeApp(appId);
      } else {
        target.putSecret(appId, serviceData);
      }
      completeReport(null);
    } catch (AdminClient.RejectedException error) {
      LOG.warn("croupier cannot serve {}: {}", appId, error.getMessage());
      synchronized (this) {
        runningApps.remove(appId, serviceData);
      }
      completeReport(null);
    } catch (IOException | RuntimeException error) {
      completeReport(error);
      Thread.sleep(RETRY_INTERVAL_MS);
    }
  }

  /** Queues the current report again, unless {@code error} is null. */
  private synchronized void completeReport(Exception error) {
    if (error != null) {
      pendingApps.add(currentApp);
      if (!hasFailed) LOG.error("Cannot report {} to croupier, and will retry", currentApp, error);
    } else if (hasFailed) {
      LOG.info("croupier accepts reports again");
    }
    hasFailed = error != null;
    currentApp = null;
    notifyAll();
  }

  private static long getTimeMs() {
    return TimeUnit.NANOSECONDS.toMillis(System.nanoTime());
  }
}
