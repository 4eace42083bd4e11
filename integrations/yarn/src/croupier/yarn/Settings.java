package croupier.yarn;

import java.io.IOException;
import java.net.URI;
import java.nio.file.Files;
import java.nio.file.Paths;
import java.security.SecureRandom;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Converts Hadoop's configuration to croupier's command line and settings. croupier validates them. */
final class Settings {
  private static final Logger LOG = LoggerFactory.getLogger(Settings.class);
  private static final String PROGRAM_KEY = "croupier.yarn.program";
  private static final String OPTIONS_KEY = "croupier.yarn.options";
  private static final String ATTACH_KEY = "croupier.yarn.attach";
  private static final String AUTHENTICATE_KEY = "spark.authenticate";
  private static final String SECRET_FILE_KEY = "spark.authenticate.secret.file";
  private static final String STOP_ON_FAILURE_KEY = "spark.yarn.shuffle.stopOnFailure";
  private static final int SECRET_LENGTH = 32;
  private static final int FIRST_UNPRIVILEGED_PORT = 1024;

  private final Configuration configuration;
  /** Null if the NodeManager's recovery is off. */
  private final Path recoveryPath;

  Settings(Configuration configuration, Path recoveryPath) {
    this.configuration = configuration;
    this.recoveryPath = recoveryPath;
  }

  boolean isAttached() {
    return !configuration.getTrimmed(ATTACH_KEY, "").isEmpty();
  }

  boolean authenticates() {
    return configuration.getBoolean(AUTHENTICATE_KEY, false);
  }

  boolean stopsOnFailure() {
    return configuration.getBoolean(STOP_ON_FAILURE_KEY, false);
  }

  /** Returns the command line, whose settings are in {@code propertiesFile}. A later flag overrides an earlier one. */
  List<String> buildCommand(java.nio.file.Path propertiesFile) {
    List<String> command = new ArrayList<>(Arrays.asList(configuration.getTrimmed(PROGRAM_KEY, "croupier"), "serve",
        "--cluster-manager=yarn", "--stop-on-stdin-eof", "--host=0.0.0.0", "--properties-file=" + propertiesFile));
    for (String directory : configuration.getTrimmedStrings(YarnConfiguration.NM_LOCAL_DIRS)) {
      if (!directory.isEmpty()) command.add("--root=" + new Path(directory).toUri().getPath());
    }
    if (recoveryPath != null) command.add("--state-dir=" + recoveryPath.toUri().getPath());
    if (!authenticates()) command.add("--no-auth");
    String options = configuration.getTrimmed(OPTIONS_KEY, "");
    if (!options.isEmpty()) command.addAll(Arrays.asList(options.split("\\s+")));
    return command;
  }

  /** Returns every {@code spark.*} setting, with Hadoop's variables expanded. */
  Properties collectSparkSettings() {
    Properties properties = new Properties();
    for (Map.Entry<String, String> entry : configuration) {
      String key = entry.getKey();
      if (key.startsWith("spark.")) properties.setProperty(key, configuration.get(key));
    }
    return properties;
  }

  /**
   * Returns the service's own secret, or null without authentication. It is random unless a file is configured.
   * {@code spark.authenticate.secret} is never used, because every tenant can read Hadoop's configuration.
   */
  String loadServiceSecret() throws IOException {
    if (!authenticates()) return null;
    String file = configuration.getTrimmed(SECRET_FILE_KEY, "");
    if (!file.isEmpty()) return Base64.getEncoder().encodeToString(Files.readAllBytes(Paths.get(file)));
    if (isAttached()) throw new IOException(ATTACH_KEY + " with " + AUTHENTICATE_KEY + " requires " + SECRET_FILE_KEY);
    byte[] bytes = new byte[SECRET_LENGTH];
    new SecureRandom().nextBytes(bytes);
    return Base64.getEncoder().encodeToString(bytes);
  }

  AdminClient createAttachedClient() throws IOException {
    String address = configuration.getTrimmed(ATTACH_KEY);
    URI url = AdminClient.parseAddress(address);
    if (authenticates() && url.getPort() >= FIRST_UNPRIVILEGED_PORT) {
      LOG.warn("While croupier is stopped, any local user can listen on {} and receive the applications' secrets: "
          + "use an admin port below {}", address, FIRST_UNPRIVILEGED_PORT);
    }
    return new AdminClient(url, loadServiceSecret());
  }
}
