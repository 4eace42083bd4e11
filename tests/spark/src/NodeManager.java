import java.io.BufferedReader;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.List;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.util.ApplicationClassLoader;
import org.apache.hadoop.util.ReflectionUtils;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.server.api.ApplicationInitializationContext;
import org.apache.hadoop.yarn.server.api.ApplicationTerminationContext;
import org.apache.hadoop.yarn.server.api.AuxiliaryService;

/**
 * Loads and calls the auxiliary service `spark_shuffle` as YARN's NodeManager does. Prints whether it started, then
 * runs one command from each line of standard input, and prints `done` with its result.
 */
public final class NodeManager {
  private static final String KEY_PREFIX = "yarn.nodemanager.aux-services.spark_shuffle.";

  private NodeManager() {}

  /** Loads the settings as a resource, like `yarn-site.xml`. An overlay could not override those of `set`. */
  private static Configuration loadConfiguration(Options options) throws IOException {
    Configuration site = new Configuration(false);
    options.conf.forEach(site::set);
    ByteArrayOutputStream xml = new ByteArrayOutputStream();
    site.writeXml(xml);
    Configuration configuration = new YarnConfiguration();
    configuration.addResource(new ByteArrayInputStream(xml.toByteArray()));
    configuration.size(); // Parses the stream, which can be read only once.
    return configuration;
  }

  private static AuxiliaryService loadService(Configuration configuration) throws Exception {
    ClassLoader loader = new ApplicationClassLoader(
        configuration.get(KEY_PREFIX + "classpath"), NodeManager.class.getClassLoader(), null);
    Thread.currentThread().setContextClassLoader(loader);
    Class<?> serviceClass = Class.forName(configuration.get(KEY_PREFIX + "class"), true, loader);
    return ReflectionUtils.newInstance(serviceClass.asSubclass(AuxiliaryService.class), null);
  }

  private static String runCommand(AuxiliaryService service, String[] words) {
    switch (words[0]) {
      case "initialize" -> service.initializeApplication(new ApplicationInitializationContext(
          "user", ApplicationId.fromString(words[1]), ByteBuffer.wrap(words[2].getBytes(StandardCharsets.UTF_8))));
      case "stop-application" ->
          service.stopApplication(new ApplicationTerminationContext(ApplicationId.fromString(words[1])));
      case "stop" -> service.stop();
      case "kill-children" -> {
        List<ProcessHandle> children = ProcessHandle.current().children().toList();
        children.forEach(ProcessHandle::destroyForcibly);
        children.forEach(child -> child.onExit().join());
        return Integer.toString(children.size());
      }
      default -> throw new IllegalArgumentException("unknown command " + words[0]);
    }
    return "";
  }

  private static void runService(Options options) throws Exception {
    Configuration configuration = loadConfiguration(options);
    AuxiliaryService service = loadService(configuration);
    service.setRecoveryPath(new Path(options.getString("recovery-path", null)));
    try {
      service.init(configuration);
      service.start();
      System.out.println("started: " + (service.getMetaData() != null));
    } catch (RuntimeException error) {
      error.printStackTrace();
      System.out.println("started: false");
    }
    BufferedReader input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    for (String line = input.readLine(); line != null; line = input.readLine()) {
      System.out.println("done " + runCommand(service, line.split(" ", 3)));
    }
  }

  public static void main(String[] args) {
    Main.runAndExit(args, NodeManager::runService);
  }
}
