package croupier.yarn;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStream;
import java.io.InputStreamReader;
import java.io.Writer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.function.Consumer;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Runs {@code croupier serve} as a child process, and restarts it when it exits.
 *
 * <p>The child drains and exits when its standard input is closed, so it never outlives a killed NodeManager.
 */
final class Supervisor {
  private static final Logger LOG = LoggerFactory.getLogger(Supervisor.class);
  private static final Logger CHILD_LOG = LoggerFactory.getLogger("croupier");
  /** Matches the level of a plain line of the child's log, and the prefix of a start-up error. */
  private static final Pattern LEVEL_PATTERN = Pattern.compile("^(?:\\S+\\s+(?:ERROR|(WARN))\\s|error:)");
  private static final String ADMIN_PREFIX = "admin on ";
  private static final String SECRET_VARIABLE = "SPARK_AUTHENTICATE_SECRET";
  private static final long START_TIMEOUT_SECONDS = 30;
  private static final long STOP_TIMEOUT_SECONDS = 10;
  private static final long LOG_TIMEOUT_MS = 1000;
  private static final long MIN_BACKOFF_MS = 100;
  /** Spark retries a fetch for 15 s. */
  private static final long MAX_BACKOFF_MS = 5000;

  private final Settings settings;
  private final Consumer<AdminClient> clientListener;
  private final Thread thread = new Thread(this::superviseChildren, "croupier-supervisor");
  private final CompletableFuture<Void> firstStart = new CompletableFuture<>();
  /** Copies the log of the latest child. Only {@link #thread} uses this field. */
  private Thread logRelay;

  // The monitor of this object guards the fields below.
  private Process child;
  private boolean isStopped;

  /** {@code clientListener} receives a client whenever a child is ready, and null whenever one exits. */
  Supervisor(Settings settings, Consumer<AdminClient> clientListener) {
    this.settings = settings;
    this.clientListener = clientListener;
  }

  /** Returns when the first child listens. After an exception, attempts continue until {@link #stop}. */
  void start() throws IOException, InterruptedException {
    thread.setDaemon(true);
    thread.start();
    try {
      firstStart.get(START_TIMEOUT_SECONDS, TimeUnit.SECONDS);
    } catch (ExecutionException error) {
      throw new IOException("cannot start croupier: " + error.getCause(), error.getCause());
    } catch (TimeoutException error) {
      throw new IOException("croupier did not start within " + START_TIMEOUT_SECONDS + " s", error);
    }
  }

  void stop() throws IOException, InterruptedException {
    Process lastChild;
    synchronized (this) {
      isStopped = true;
      lastChild = child;
    }
    thread.interrupt();
    if (lastChild == null) return;
    lastChild.getOutputStream().close();
    if (!lastChild.waitFor(STOP_TIMEOUT_SECONDS, TimeUnit.SECONDS)) lastChild.destroyForcibly();
  }

  private void superviseChildren() {
    long backoffMs = MIN_BACKOFF_MS;
    try {
      while (true) {
        long startTime = System.nanoTime();
        Exception failure = runChild();
        // The child's last lines give the reason, and a NodeManager that stops on this failure would lose them.
        if (logRelay != null) logRelay.join(LOG_TIMEOUT_MS);
        firstStart.completeExceptionally(failure);
        boolean wasStable = TimeUnit.NANOSECONDS.toMillis(System.nanoTime() - startTime) > MAX_BACKOFF_MS;
        backoffMs = wasStable ? MIN_BACKOFF_MS : Math.min(2 * backoffMs, MAX_BACKOFF_MS);
        synchronized (this) {
          if (isStopped) return;
        }
        LOG.error("Restarting croupier in {} ms after: {}", backoffMs, failure.toString());
        Thread.sleep(backoffMs);
      }
    } catch (InterruptedException stopped) {
      LOG.debug("Stopped supervising croupier");
    }
  }

  /** Runs one child until it exits, and returns the reason. */
  private Exception runChild() throws InterruptedException {
    try {
      return new IOException("croupier exited with status " + startChild().waitFor());
    } catch (IOException | RuntimeException error) {
      return error;
    } finally {
      // Any local user can now listen on the admin port, so no secret may be sent there.
      clientListener.accept(null);
    }
  }

  /** Returns when the child is ready or has closed its standard output. */
  private Process startChild() throws IOException, InterruptedException {
    String secret = settings.loadServiceSecret();
    // The settings may include passwords, so they are in a private file instead of the command line.
    Path propertiesFile = Files.createTempFile("croupier-", ".properties");
    try {
      try (Writer writer = Files.newBufferedWriter(propertiesFile, StandardCharsets.UTF_8)) {
        settings.collectSparkSettings().store(writer, null);
      }
      ProcessBuilder builder = new ProcessBuilder(settings.buildCommand(propertiesFile));
      builder.environment().remove(SECRET_VARIABLE);
      if (secret != null) builder.environment().put(SECRET_VARIABLE, secret);
      Process process = spawnProcess(builder);
      String address = readAdminAddress(process);
      if (address != null) {
        clientListener.accept(new AdminClient(AdminClient.parseAddress(address), secret));
        firstStart.complete(null);
      }
      return process;
    } finally {
      Files.deleteIfExists(propertiesFile);
    }
  }

  private synchronized Process spawnProcess(ProcessBuilder builder) throws IOException, InterruptedException {
    if (isStopped) throw new InterruptedException();
    // The previous child is still running only if its start-up ended with an exception.
    if (child != null) child.destroyForcibly();
    LOG.info("Starting {}", builder.command());
    child = builder.start();
    BufferedReader log = createReader(child.getErrorStream());
    logRelay = new Thread(() -> relayLog(log), "croupier-log");
    logRelay.setDaemon(true);
    logRelay.start();
    return child;
  }

  private static String readAdminAddress(Process process) throws IOException {
    try (BufferedReader output = createReader(process.getInputStream())) {
      for (String line = output.readLine(); line != null; line = output.readLine()) {
        if (line.startsWith(ADMIN_PREFIX)) return line.substring(ADMIN_PREFIX.length());
      }
      return null;
    }
  }

  private static void relayLog(BufferedReader reader) {
    try (BufferedReader log = reader) {
      for (String line = log.readLine(); line != null; line = log.readLine()) {
        Matcher level = LEVEL_PATTERN.matcher(line);
        if (!level.find()) {
          CHILD_LOG.info(line);
        } else if (level.group(1) != null) {
          CHILD_LOG.warn(line);
        } else {
          CHILD_LOG.error(line);
        }
      }
    } catch (IOException error) {
      LOG.debug("Cannot read croupier's log", error);
    }
  }

  private static BufferedReader createReader(InputStream stream) {
    return new BufferedReader(new InputStreamReader(stream, StandardCharsets.UTF_8));
  }
}
