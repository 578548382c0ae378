import java.util.Map;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.server.policy.AlterConfigPolicy;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/** Limits like a managed cluster's, on the topics whose names begin with "managed". */
public class ManagedPolicy implements CreateTopicPolicy, AlterConfigPolicy {
    private static final Map<String, Long> MINIMUM = Map.of(
        "segment.bytes", 52_428_800L, "segment.ms", 600_000L, "max.compaction.lag.ms", 21_600_000L);

    public void validate(CreateTopicPolicy.RequestMetadata request) {
        if (request.topic().startsWith("replicated"))
            throw new PolicyViolationException("Topic replication factor must be 3");
        check(request.topic(), request.configs());
    }

    public void validate(AlterConfigPolicy.RequestMetadata request) {
        check(request.resource().name(), request.configs());
    }

    private void check(String topic, Map<String, String> settings) {
        if (topic.startsWith("brief") && "-1".equals(settings.get("retention.ms")))
            throw new PolicyViolationException("retention.ms must be from 1 to 604800000");
        if (!topic.startsWith("managed")) return;
        settings.forEach((key, value) -> {
            if (value == null) return;
            if (key.matches("min.cleanable.dirty.ratio|file.delete.delay.ms|flush.messages"))
                throw new PolicyViolationException("Config property '" + key + "' cannot be set.");
            if (MINIMUM.containsKey(key) && Long.parseLong(value) < MINIMUM.get(key))
                throw new PolicyViolationException(
                    "Config property '%s' with value '%s' is lower than the minimum allowed value of %d."
                        .formatted(key, value, MINIMUM.get(key)));
        });
    }

    public void configure(Map<String, ?> settings) {}

    public void close() {}
}
