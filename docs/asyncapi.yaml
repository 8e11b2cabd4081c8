asyncapi: 3.0.0
info:
  title: Driftband
  version: 0.2.0
  description: Readings in; intervals, adjustments, alerts and rejects out. See messages.md.
  license: { name: Apache-2.0 }
defaultContentType: application/json

servers:
  kafka: { host: "127.0.0.1:9092", protocol: kafka }

channels:
  readings:
    address: "{prefix}.readings"
    description: Key each record by its series.
    parameters: { prefix: { $ref: "#/components/parameters/prefix" } }
    messages:
      record: { payload: { $ref: "#/components/schemas/record" } }
  intervals:
    address: "{prefix}.intervals"
    description: A message per interval or label set issued, keyed by series.
    parameters: { prefix: { $ref: "#/components/parameters/prefix" } }
    messages:
      interval: { payload: { $ref: "#/components/schemas/interval" } }
      labelSet: { payload: { $ref: "#/components/schemas/labelSet" } }
  adjustments:
    address: "{prefix}.adjustments"
    description: A message per interval or label set scored, keyed by series.
    parameters: { prefix: { $ref: "#/components/parameters/prefix" } }
    messages:
      adjustment: { payload: { $ref: "#/components/schemas/adjustment" } }
      labelAdjustment: { payload: { $ref: "#/components/schemas/labelAdjustment" } }
  alerts:
    address: "{prefix}.alerts"
    description: A message per change of state, keyed by series or cohort.
    parameters: { prefix: { $ref: "#/components/parameters/prefix" } }
    messages:
      seriesAlert: { payload: { $ref: "#/components/schemas/seriesAlert" } }
      cohortAlert: { payload: { $ref: "#/components/schemas/cohortAlert" } }
  rejects:
    address: "{prefix}.rejects"
    description: A message per input message and reason for rejecting it.
    parameters: { prefix: { $ref: "#/components/parameters/prefix" } }
    messages:
      reject: { payload: { $ref: "#/components/schemas/reject" } }

operations:
  read: { action: receive, channel: { $ref: "#/channels/readings" } }
  issue: { action: send, channel: { $ref: "#/channels/intervals" } }
  score: { action: send, channel: { $ref: "#/channels/adjustments" } }
  alert: { action: send, channel: { $ref: "#/channels/alerts" } }
  reject: { action: send, channel: { $ref: "#/channels/rejects" } }

components:
  parameters:
    prefix: { default: driftband, description: The --prefix setting. }

  schemas:
    record:
      type: object
      required: [series]
      anyOf:
        - required: [value]
        - required: [forecast]
        - required: [forecast_lower, forecast_upper]
        - required: [probabilities]
        - required: [label]
      properties:
        series: &name { type: string, minLength: 1, maxLength: 512 }
        time:
          type: [string, number, "null"]
          description: RFC 3339, a local time under --zone, or epoch s, ms, us or ns.
        value: &given { type: [number, "null"], exclusiveMinimum: -1.0e+30, exclusiveMaximum: 1.0e+30 }
        forecast: *given
        forecast_sd: { type: [number, "null"], minimum: 0, exclusiveMaximum: 1.0e+30 }
        forecast_lower: *given
        forecast_upper: *given
        horizon: &horizon { type: integer, minimum: 1, maximum: 168 }
        features: { type: [object, "null"], maxProperties: 64, additionalProperties: *given }
        cohort: { type: [string, "null"], minLength: 1, maxLength: 512 }
        probabilities:
          type: object
          additionalProperties: &share { type: number, minimum: 0, maximum: 1 }
        embedding: { type: array, items: { type: number } }
        label: { type: [string, integer, boolean] }

    interval:
      type: object
      required: [series, time, horizon, alpha, forecast, lower, upper, status]
      properties:
        series: *name
        time: &time
          type: string
          format: date-time
          pattern: '^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{6}|\.\d{9})?Z$'
        horizon: *horizon
        alpha: &alpha { type: number, exclusiveMinimum: 0, exclusiveMaximum: 1 }
        forecast: { type: number }
        lower: &bound { type: [number, "null"], description: Null if the side is unbounded. }
        upper: *bound
        status: &status { type: string, enum: [warming, calibrated] }
        joint_lower: *bound
        joint_upper: *bound
        forecaster: { type: [string, "null"], description: Whose forecast it is. }
        trend: &part { type: [number, "null"], description: A part of a PDTrans forecast. }
        season: *part
        reissued: &reissued { const: true, description: Published again after an upgrade. }

    adjustment:
      type: object
      required: [series, time, horizon, alpha, forecast, lower, upper, status,
                 value, covered, adjustment, decayed_residual, coverage, rank, late]
      properties:
        series: *name
        time: *time
        horizon: *horizon
        alpha: *alpha
        forecast: { type: [number, "null"], description: Null for a late reading with none before it. }
        lower: *bound
        upper: *bound
        status: *status
        value: { type: number }
        covered: { type: boolean }
        adjustment: &adjustment { type: number, description: What feedback has added to alpha. }
        decayed_residual: { type: number, minimum: 0 }
        coverage: *share
        rank: { type: [number, "null"], minimum: 0, maximum: 1 }
        late: { type: boolean, description: It arrived after a later reading had been processed. }
        joint_lower: *bound
        joint_upper: *bound
        path_covered: { type: [boolean, "null"], description: Null except on a path's last step. }

    labelSet:
      type: object
      required: [series, time, horizon, alpha, status, labels]
      properties:
        series: *name
        time: *time
        horizon: *horizon
        alpha: *alpha
        status: *status
        labels: &labels { type: array, items: { type: string } }
        reissued: *reissued

    labelAdjustment:
      type: object
      required: [series, time, horizon, alpha, status, labels, label, covered, adjustment, coverage]
      properties:
        series: *name
        time: *time
        horizon: *horizon
        alpha: *alpha
        status: *status
        labels: *labels
        label: { type: string }
        covered: { type: boolean }
        adjustment: *adjustment
        coverage: *share

    seriesAlert:
      type: object
      required: [series, member_of, time, since, kind, state, message, measure, observed, expected]
      properties:
        series: *name
        member_of: *name
        time: *time
        since: *time
        kind: &kind { type: string, enum: [coverage_low, coverage_high, error_shift, silent] }
        state: &state { type: string, enum: [firing, resolved] }
        message: { type: string }
        measure:
          type: string
          enum: [coverage, mean_absolute_error, mean_error, seconds_between_readings]
        observed: { type: number }
        expected: { type: number }
        readings: { type: integer }
        log10_evidence: { type: number }
        reissued: *reissued

    cohortAlert:
      type: object
      required: [cohort, time, since, kind, state, message, affected, members, examples]
      properties:
        cohort: *name
        time: *time
        since: *time
        kind: *kind
        state: *state
        message: { type: string }
        affected: { type: integer }
        members: { type: integer }
        examples: { type: array, items: *name }
        reissued: *reissued

    reject:
      type: object
      required: [reason, detail, topic, partition, offset, size, text, bytes]
      properties:
        reason:
          type: string
          enum: [bad_field, bad_horizon, bad_json, bad_line, bad_name, bad_senml, bad_time,
                 bad_uncertainty, duplicate, no_value, not_finite, out_of_order, time_leap,
                 tombstone, too_large, too_many_series, undated, unmatched_label, unpaired_value,
                 unsupported_format]
        detail: { type: string }
        topic: { type: string }
        partition: { type: integer }
        offset: { type: integer }
        size: { type: integer }
        text: { type: string, description: "The first 4,096 bytes, read as UTF-8." }
        bytes: { type: string, contentEncoding: base64, description: The same bytes, exactly. }
