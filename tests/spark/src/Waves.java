import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;

/**
 * Runs groups of concurrent reducers with Spark's client, as standard input directs. Each reducer has its own
 * connections, as if it ran in a separate executor, and verifies every checksum.
 *
 * <p>A line of input is one wave: at most `--tasks` reducers, separated by spaces, each of the form
 * `PARTITION:START_DELAY_MS:MAP,MAP,...`. It prints `ready` at the start and after each wave.
 */
public final class Waves {
  private static void runWaves(Options options) throws Exception {
    MapOutputs outputs = new MapOutputs(options.getString("dir", null));
    int taskCount = (int) options.getLong("tasks", 4);
    List<ReduceClient> clients = new ArrayList<>();
    for (int i = 0; i < taskCount; i++) clients.add(new ReduceClient(options, outputs));
    ScheduledExecutorService taskPool = Executors.newScheduledThreadPool(taskCount);

    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    System.out.println("ready");
    for (String wave = input.readLine(); wave != null; wave = input.readLine()) {
      List<Future<?>> tasks = new ArrayList<>();
      for (String reducer : wave.split(" ")) tasks.add(scheduleReducer(reducer, clients.get(tasks.size()), taskPool));
      for (Future<?> task : tasks) task.get();
      System.out.println("ready");
    }
  }

  private static Future<?> scheduleReducer(String reducer, ReduceClient client, ScheduledExecutorService taskPool) {
    String[] fields = reducer.split(":");
    int partition = Integer.parseInt(fields[0]);
    long startDelayMs = Long.parseLong(fields[1]);
    int[] mapOrder = Arrays.stream(fields[2].split(",")).mapToInt(Integer::parseInt).toArray();
    List<ReduceClient.Request> requests = client.planRequests(partition, mapOrder);
    Runnable task = () -> client.runRequests(requests, ReduceClient.Verification.LENGTH_AND_CHECKSUM);
    return taskPool.schedule(task, startDelayMs, TimeUnit.MILLISECONDS);
  }

  public static void main(String[] args) {
    Main.runAndExit(args, Waves::runWaves);
  }
}
