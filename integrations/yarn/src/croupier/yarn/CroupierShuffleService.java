package croupier.yarn;

import java.io.IOException;
import java.net.URL;
import java.nio.ByteBuffer;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.yarn.server.api.ApplicationInitializationContext;
import org.apache.hadoop.yarn.server.api.ApplicationTerminationContext;
import org.apache.hadoop.yarn.server.api.AuxiliaryService;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/**
 * Replaces Spark's {@code YarnShuffleService}. It runs {@code croupier serve}, or attaches to a running one, and
 * reports each application's secret and end to it.
 */
public final class CroupierShuffleService extends AuxiliaryService {
  private static final Logger LOG = LoggerFactory.getLogger(CroupierShuffleService.class);
  private static final String OVERLAY_RESOURCE = "spark-shuffle-site.xml";

  private Settings settings;
  private final AppReporter reporter = new AppReporter();
  /** Null if the service is attached, or has not started. */
  private Supervisor supervisor;

  /** Called by the NodeManager, which uses the name from its configuration instead of this one. */
  public CroupierShuffleService() {
    super("spark_shuffle");
  }

  @Override
  protected void serviceInit(Configuration nodeManagerConfiguration) throws Exception {
    Configuration configuration = new Configuration(nodeManagerConfiguration);
    URL overlay = Thread.currentThread().getContextClassLoader().getResource(OVERLAY_RESOURCE);
    if (overlay != null) {
      LOG.info("Applying the settings in {}", overlay);
      configuration.addResource(overlay);
    }
    settings = new Settings(configuration, getRecoveryPath());
    super.serviceInit(configuration);
  }

  @Override
  protected void serviceStart() throws Exception {
    reporter.start();
    try {
      if (settings.isAttached()) {
        AdminClient client = settings.createAttachedClient();
        reporter.setClient(client);
        client.checkLiveness();
      } else {
        supervisor = new Supervisor(settings, reporter::setClient);
        supervisor.start();
      }
    } catch (IOException error) {
      if (settings.stopsOnFailure()) throw error;
      LOG.error("croupier is unavailable, so Spark's executors cannot start on this node", error);
    }
    super.serviceStart();
  }

  @Override
  protected void serviceStop() throws Exception {
    reporter.stop();
    if (supervisor != null) supervisor.stop();
    super.serviceStop();
  }

  /** Called once for each container. The data is opaque here: croupier parses it. */
  @Override
  public void initializeApplication(ApplicationInitializationContext context) {
    if (!settings.authenticates()) return;
    ByteBuffer buffer = context.getApplicationDataForService().duplicate();
    byte[] serviceData = new byte[buffer.remaining()];
    buffer.get(serviceData);
    reporter.reportStart(context.getApplicationId().toString(), serviceData);
  }

  @Override
  public void stopApplication(ApplicationTerminationContext context) {
    reporter.reportEnd(context.getApplicationId().toString());
  }

  /** The NodeManager refuses containers for a service whose metadata is null. */
  @Override
  public ByteBuffer getMetaData() {
    return ByteBuffer.allocate(0);
  }
}
